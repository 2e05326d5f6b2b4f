//! Covers the shell completions and the manual pages that the binary generates.

use std::fs;

use crate::harness::waypost;

#[test]
fn completions_list_commands_and_flags_for_every_shell() {
    for shell in ["bash", "elvish", "fish", "powershell", "Zsh"] {
        let script = waypost("completions").arg(shell).ok();
        assert!(script.contains("subscription") && script.contains("dedup-id"), "{shell}");
    }
    waypost("completions csh").fails(2, "bash");
}

#[test]
fn every_command_has_a_manual_page_with_examples() {
    let folder = tempfile::tempdir().unwrap();
    waypost("man --out").arg(folder.path().join("man1")).ok();
    let page = |name: &str| fs::read_to_string(folder.path().join(format!("man1/{name}.1"))).unwrap();
    let main_page = waypost("man").ok();
    assert_eq!(page("waypost"), main_page);

    let commands: Vec<_> = main_page.lines().filter_map(|line| line.strip_suffix("(1)")).collect();
    assert!(commands.len() > 30, "{main_page}");
    for name in commands {
        assert!(page(&name.replace('\\', "")).contains(".SH EXAMPLES\n.nf\n"), "{name}");
    }
    waypost("man --out").arg(folder.path().join("man1/waypost.1")).fails(1, "cannot write the pages");
}
