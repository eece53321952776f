//! A seeded simulation of crashes and disk faults, with the real layers in this process.
//!
//! One thread decides every step, so a seed gives the same history each time. `DOVETAIL_TEST_SEEDS` chooses the
//! seeds: one, as in `17`, or a range, as in `0..10000`.

mod disk;
mod model;
mod process;
mod requests;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use disk::Fault;
use dovetail_shared_logic::statement::limits::STACK_BYTES;
use itertools::Itertools;
use parking_lot::Mutex;
use rand::prelude::*;
use world::{Crash, Step, World};

const STEPS: usize = 24;
/// No more cases start once this many have failed.
const MOST_FAILURES: usize = 10;

/// Each step with its weight, and roughly how many calls it makes to the disk.
const CHOICES: [(Step, u32, usize); 14] = [
    (Step::Ingest, 24, 2),
    (Step::Resend, 4, 2),
    (Step::Load, 3, 18),
    (Step::Erase, 3, 6),
    (Step::Define, 4, 12),
    (Step::FullRun, 3, 6),
    (Step::IncrementalRun, 4, 6),
    (Step::Job, 0, 66),
    (Step::Archive, 9, 24),
    (Step::Compact, 0, 22),
    (Step::CleanUp, 14, 30),
    (Step::Speed, 18, 6),
    (Step::Restart, 4, 14),
    (Step::Settle, 3, 0),
];

const FAULTS: [Fault; 5] = [Fault::CrashBefore, Fault::CrashAfter, Fault::Error, Fault::Errors, Fault::Full];

pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("DOVETAIL_TEST_SEEDS") else { return usual };
    let number = |text: &str| text.parse::<u64>().expect("DOVETAIL_TEST_SEEDS is a number, or FROM..TO");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

fn calmly(world: &mut World, steps: &[Step]) {
    for &step in steps {
        world.step(step, None, Crash::Kill);
    }
}

fn random_history(world: &mut World) {
    calmly(world, &[Step::Restart, Step::Define, Step::Job]);
    if world.rng.random_bool(0.3) {
        calmly(world, &[Step::Settle, Step::Define, Step::Settle, Step::Retain, Step::Settle]);
    }
    let is_fragmented = world.rng.random_bool(0.05);
    calmly(world, &[if is_fragmented { Step::Fragment } else { Step::Ingest }]);
    for _ in 0..STEPS {
        let has_job = world.has_queued_job();
        let weight = |&(step, weight, _): &(Step, u32, usize)| match step {
            Step::Job if has_job => 60,
            Step::Compact if is_fragmented => 20,
            _ => weight,
        };
        let rng = &mut world.rng;
        let &(step, _, calls) = CHOICES.choose_weighted(rng, weight).unwrap();
        let chance = if step == Step::Job { 0.5 } else { 0.25 };
        let fault = (calls > 0 && rng.random_bool(chance))
            .then(|| (*FAULTS.choose(rng).unwrap(), rng.random_range(0..calls)));
        let crash = *[Crash::Kill, Crash::PowerLoss].choose(rng).unwrap();
        world.step(step, fault, crash);
        if world.disk.is_full() && world.rng.random_bool(0.25) {
            world.disk.free_space();
        }
    }
    world.finish();
}

/// Plays a history in a new world. Returns its trace, which is the error if a check has failed.
fn play(seed: u64, history: impl FnOnce(&mut World)) -> Result<Vec<String>, String> {
    let mut world = World::new(seed);
    match catch_unwind(AssertUnwindSafe(|| history(&mut world))) {
        Ok(()) => Ok(world.disk.trace()),
        Err(panic) => {
            let message =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(format!("{}\n{}", world.disk.trace().join("\n"), message.unwrap_or_default()))
        }
    }
}

/// Checks cases on every core. The first failure is shown in full, and the others by name.
fn check_all<T: Send>(
    cases: impl Iterator<Item = T> + Send,
    check: impl Fn(T) -> Result<(), (String, String)> + Sync,
) {
    let (cases, failures) = (Mutex::new(cases), Mutex::new(Vec::new()));
    let work = || {
        let runtime = process::runtime();
        let _context = runtime.enter();
        let next = || cases.lock().next().filter(|_| failures.lock().len() < MOST_FAILURES);
        std::iter::from_fn(next)
            .filter_map(|case| check(case).err())
            .for_each(|failure| failures.lock().push(failure));
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).unwrap();
        }
    });
    let failures = failures.into_inner();
    if let Some((name, trace)) = failures.first() {
        panic!("{name}:\n{trace}\n\nfailed: {}", failures.iter().map(|(name, _)| name).join(", "));
    }
}

#[test]
fn random_histories_keep_the_guarantee() {
    check_all(seeds(0..300), |seed| {
        play(seed, random_history).map(drop).map_err(|trace| (format!("DOVETAIL_TEST_SEEDS={seed}"), trace))
    });
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    check_all(0..6, |seed| {
        assert_eq!(play(seed, random_history), play(seed, random_history), "seed {seed}");
        Ok(())
    });
}

/// Steps that set the scene, and then the step to be struck.
const SCENES: [&[Step]; 14] = {
    use Step::*;
    [
        &[Restart],
        &[Restart, Ingest, Ingest],
        &[Restart, Ingest, Archive],
        &[Restart, Ingest, Archive, Speed, CleanUp],
        &[Restart, Fragment, Compact],
        &[Restart, Ingest, Define],
        &[Restart, Ingest, Define, Job],
        &[Restart, Define, Job, Ingest, FullRun, Job],
        &[Restart, Define, Job, Ingest, Archive, IncrementalRun, Job, Speed, Speed],
        &[Restart, Define, Settle, Retain, Settle, Ingest, Ingest, FullRun, Job],
        &[Restart, Define, Settle, Retain, Settle, Ingest, Ingest, FullRun, Job, Speed, Speed, CleanUp],
        &[Restart, Load],
        &[Restart, Load, Job],
        &[Restart, Ingest, Speed, Erase, Job],
    ]
};

/// Dying after one call leaves the disk as dying before the next does, so these are both sides of each.
#[test]
fn a_crash_or_an_error_at_each_call_to_the_disk_keeps_the_guarantee() {
    let faults = [
        (Fault::CrashBefore, Crash::PowerLoss),
        (Fault::CrashAfter, Crash::Kill),
        (Fault::Error, Crash::Kill),
    ];
    check_all(SCENES.into_iter().cartesian_product(faults), |(scene, (fault, crash))| {
        let (&target, before) = scene.split_last().unwrap();
        for calls in 0.. {
            let mut has_struck = false;
            let history = |world: &mut World| {
                calmly(world, before);
                has_struck = world.step(target, Some((fault, calls)), crash);
                // Whatever the process builds on now must outlast the loss of power that ends each history.
                calmly(world, &[Step::Ingest]);
                world.finish();
            };
            play(1, history).map_err(|trace| (format!("{fault:?} at call {calls} of {scene:?}"), trace))?;
            if !has_struck {
                assert!(calls > 0, "{scene:?} does not touch the disk");
                break;
            }
        }
        Ok(())
    });
}
