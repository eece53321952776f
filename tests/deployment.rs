//! The files in `deploy/` and their page use only commands, flags and variables that the binary has.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::stdout;

const FILES: [&str; 6] = [
    "deploy/Dockerfile",
    "deploy/compose.yaml",
    "deploy/dovetail.service",
    "deploy/kubernetes/ballista.yaml",
    "deploy/kubernetes/kustomization.yaml",
    "deploy/kubernetes/layers.yaml",
];
const COMMANDS: [&[&str]; 3] = [&["serve"], &["cluster", "scheduler"], &["cluster", "executor"]];

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// Flags are parsed in order, so any before `--help` that is unknown or has a bad value fails the command.
fn help(words: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dovetail"));
    stdout(command.args(words).arg("--help").output().unwrap())
}

#[test]
fn every_variable_exists() {
    let known = COMMANDS.map(help).concat();
    for path in FILES.into_iter().chain(["deploy/services.sh", "docs/deployment.md"]) {
        let text = read(path);
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let is_the_binarys = |rest: &&str| !rest.is_empty() && !rest.starts_with("SERVICES_");
        for name in words.filter_map(|word| word.strip_prefix("DOVETAIL_")).filter(is_the_binarys) {
            assert!(known.contains(&format!("[env: DOVETAIL_{name}]")), "{path}: DOVETAIL_{name}");
        }
    }
}

#[test]
fn every_command_line_parses() {
    let mut lines = 0;
    for text in FILES.map(read).into_iter().chain([read("docs/deployment.md")]) {
        for line in text.lines() {
            let words = line.split([' ', ',', '[', ']', '"']).filter(|word| !word.is_empty());
            let words: Vec<_> = words.take_while(|word| *word != "#").collect();
            if let Some((first, rest)) = words.split_first()
                && (["args:", "command:", "CMD", "dovetail"].contains(first)
                    || first.starts_with("ExecStart="))
                && COMMANDS.iter().any(|command| rest.starts_with(command))
            {
                assert!(help(rest).contains("Usage"), "{line}");
                lines += 1;
            }
        }
    }
    assert!(lines >= 12, "only {lines} command lines were found");
}
