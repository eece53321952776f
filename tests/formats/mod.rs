//! What earlier releases stored, and what later ones may. See the READMEs in `fixtures/`.

mod first;
mod second;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Launch, Server, eventually, stderr, stdout};

fn fixture(format: u32, path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}")).join(path)
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &target);
        } else {
            fs::write(target, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

fn copy_of_folder(format: u32) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture(format, "data"), folder.path());
    folder
}

fn launch(folder: &Path) -> Launch {
    Launch::serve().flag("--data", folder.to_str().unwrap())
}

fn assert_views(server: &Server, expected: &Value) {
    for (view, rows) in expected.as_object().unwrap() {
        // A release with another layout of state first rebuilds the batch views.
        let sql = format!("SELECT * FROM {view}");
        eventually("the view is served", || server.sql(&sql).status == 200);
        server.assert(&sql, rows.clone());
    }
}

fn restored(format: u32) -> Server {
    let mut server = Server::with(&[]);
    stdout(server.cli(&["restore", fixture(format, "data.backup").to_str().unwrap(), "--data", "restored"]));
    server.restart_with("--data", "restored");
    server
}

/// Raises the version of the first document in `content`.
fn from_the_future(mut content: Vec<u8>) -> Vec<u8> {
    let at = memchr::memmem::find(&content, b"{\"format\":1").unwrap();
    content.splice(at..at + 11, *b"{\"format\":999");
    content
}

#[test]
fn a_newer_format_is_refused_with_a_request_to_upgrade() {
    for part in ["manifests", "jobs", "log"] {
        let folder = copy_of_folder(1);
        let path =
            fs::read_dir(folder.path().join(part)).unwrap().map(|entry| entry.unwrap().path()).max().unwrap();
        let content = from_the_future(fs::read(&path).unwrap());
        fs::write(&path, &content).unwrap();
        let refusal = launch(folder.path()).refusal();
        let words = [path.file_name().unwrap().to_str().unwrap(), "format version 999", "upgrade"];
        assert!(words.iter().all(|word| refusal.contains(word)), "{refusal}");
        assert_eq!(fs::read(&path).unwrap(), content);
    }
    let other = Server::with(&[]);
    other.write("newer", from_the_future(fs::read(fixture(1, "data.backup")).unwrap()));
    let refusal = stderr(other.cli(&["restore", "newer", "--data", "restored"]));
    assert!(refusal.contains("format version 999") && refusal.contains("upgrade"), "{refusal}");
}
