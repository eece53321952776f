//! What every [`Store`] must do. A backend runs it with `suite!(|scratch_folder| its_empty_store)`.

use std::io::{Read, Write};

use dovetail_shared_logic::ErrorKind;

use super::Store;

macro_rules! suite {
    (#[$attribute:meta] $open:expr) => {
        $crate::store::conformance::suite!(@all [#[$attribute]] $open);
    };
    (@all $attributes:tt $open:expr) => {
        $crate::store::conformance::suite!(@cases $attributes $open;
            put_replaces_and_put_new_does_not,
            one_of_many_racing_creators_wins,
            only_the_current_version_is_replaced,
            one_of_many_racing_replacers_wins,
            an_upload_appears_only_when_finished,
            empty_and_large_files_read_back,
            listing_is_sorted_deep_and_by_whole_folder_names,
            an_open_file_outlives_its_deletion
        );
    };
    (@cases $attributes:tt $open:expr; $($case:ident),*) => {
        $($crate::store::conformance::suite!(@case $attributes $open; $case);)*
    };
    (@case [$($attribute:tt)*] $open:expr; $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            let folder = tempfile::tempdir().unwrap();
            $crate::store::conformance::$case(&($open)(folder.path()));
        }
    };
    ($open:expr) => {
        $crate::store::conformance::suite!(@all [] $open);
    };
}
pub(crate) use suite;

pub fn put_replaces_and_put_new_does_not(store: &dyn Store) {
    assert_eq!(store.get("a/b").unwrap(), None);
    assert!(store.put_new("a/b", b"first").unwrap());
    assert!(!store.put_new("a/b", b"second").unwrap());
    assert_eq!(store.get("a/b").unwrap().unwrap(), b"first");
    store.put("a/b", b"third").unwrap();
    assert_eq!(store.get("a/b").unwrap().unwrap(), b"third");
}

pub fn one_of_many_racing_creators_wins(store: &dyn Store) {
    let winners: Vec<u8> = std::thread::scope(|scope| {
        let racers: Vec<_> =
            (0..8).map(|n| scope.spawn(move || store.put_new("a/b", &[n]).unwrap().then_some(n))).collect();
        racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(store.get("a/b").unwrap().unwrap(), winners);
}

pub fn only_the_current_version_is_replaced(store: &dyn Store) {
    store.put("a/b", b"first").unwrap();
    let (_, first) = store.get_versioned("a/b").unwrap().unwrap();
    let second = store.replace("a/b", b"second", &first).unwrap().unwrap();
    assert_eq!(store.replace("a/b", b"third", &first).unwrap(), None);
    assert_eq!(store.get_versioned("a/b").unwrap().unwrap(), (b"second".to_vec(), second.clone()));
    assert_eq!(store.list_versioned("a").unwrap(), [("a/b".to_owned(), second)]);
}

pub fn one_of_many_racing_replacers_wins(store: &dyn Store) {
    store.put("a/b", b"first").unwrap();
    let (_, first) = &store.get_versioned("a/b").unwrap().unwrap();
    let winners: Vec<u8> = std::thread::scope(|scope| {
        let race = |n| scope.spawn(move || store.replace("a/b", &[n], first).unwrap().map(|_| n));
        let racers: Vec<_> = (0..8).map(race).collect();
        racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(store.get("a/b").unwrap().unwrap(), winners);
}

pub fn empty_and_large_files_read_back(store: &dyn Store) {
    // The length of the pattern is prime, so that parts in the wrong order would show.
    let pattern = Vec::from_iter(0..251);
    for (path, written) in [("a/date=empty", Vec::new()), ("a/date=large", pattern.repeat(150_000))] {
        let mut upload = store.create(path).unwrap();
        upload.write_all(&written).unwrap();
        assert_eq!(upload.finish().unwrap(), written.len() as u64);
        let mut read = Vec::new();
        store.open(path).unwrap().read_to_end(&mut read).unwrap();
        assert!(read == written, "{path}");
        let (size, third) = (written.len() as u64, written.len() / 3);
        let blob = store.blob(path, size + 1_000_000).unwrap();
        assert!(blob.read(third as u64, third as u64).unwrap() == written[third..2 * third], "{path}");
        assert_eq!(blob.read(size + 999_000, 1).unwrap_err().kind, ErrorKind::Damaged, "{path}");
        assert_eq!(store.list("a").unwrap(), [path]);
        store.delete(path).unwrap();
    }
}

pub fn an_upload_appears_only_when_finished(store: &dyn Store) {
    let [mut kept, mut dropped] = ["a/kept", "a/dropped"].map(|path| store.create(path).unwrap());
    kept.write_all(&[7; 100_000]).unwrap();
    dropped.write_all(&[7; 100_000]).unwrap();
    assert!(store.list("a").unwrap().is_empty());
    drop(dropped);
    assert_eq!(kept.finish().unwrap(), 100_000);
    assert_eq!(store.list("a").unwrap(), ["a/kept"]);
}

pub fn listing_is_sorted_deep_and_by_whole_folder_names(store: &dyn Store) {
    for path in ["a/z", "a/b/c", "ab/c"] {
        store.put(path, b"").unwrap();
    }
    assert_eq!(store.list("a").unwrap(), ["a/b/c", "a/z"]);
    assert_eq!(store.list("a/").unwrap(), ["a/b/c", "a/z"]);
    assert!(store.list("nothing").unwrap().is_empty());
}

pub fn an_open_file_outlives_its_deletion(store: &dyn Store) {
    store.put("a/b/c", b"text").unwrap();
    let mut file = store.open("a/b/c").unwrap();
    store.delete("a/b/c").unwrap();
    store.delete("a/b/c").unwrap();
    let mut text = String::new();
    file.read_to_string(&mut text).unwrap();
    assert_eq!(text, "text");
    let error = store.open("a/b/c").unwrap_err();
    assert!(error.kind == ErrorKind::Damaged && error.message.contains("a/b/c"), "{error}");
}
