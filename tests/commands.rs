//! The commands that need no cluster.

#![cfg(test)]

use std::{fs, os::unix::fs::symlink};

use lab::{Process, Program};

fn program() -> Program {
    Program::new(env!("CARGO_BIN_EXE_sdewan-sync"))
}

#[test]
fn wait_follows_the_kubelets_link_and_takes_only_a_value_for_this_sandbox() {
    let volume = tempfile::tempdir().unwrap();
    let path = |name: &str| volume.path().join(name);
    let project = |version: &str, value: &str| {
        fs::write(path(version), value).unwrap();
        symlink(version, path("next")).unwrap();
        fs::rename(path("next"), path("steered")).unwrap();
    };
    let (file, program) =
        (format!("--file={}", path("steered").display()), program().env("POD_IPS", "10.244.0.1,fd00::1"));
    let briefly = ["wait", &file, "--timeout=100ms"];
    program.run(&briefly).fails_with("cannot be read");
    project("1", "");
    program.run(&briefly).fails_with("lists the readiness gate");
    assert!(program.run(&[&briefly[..], &["--fail-open"]].concat()).success);
    project("2", "10.244.0.10");
    let mut waiting = Process::spawn(&mut program.command(&["wait", &file]), &path("log"));
    program.run(&briefly).fails_with("which is not for 10.244.0.1");
    assert!(waiting.exit_status().is_none());
    project("3", "10.244.0.1");
    assert!(waiting.ends().success());
}

#[test]
fn wait_says_how_to_opt_out_and_then_becomes_the_command() {
    let volume = tempfile::tempdir().unwrap();
    let (file, log) = (volume.path().join("steered"), volume.path().join("log"));
    let flag = format!("--file={}", file.display());
    let script = ["wait", &flag, "--timeout=never", "--", "sh", "-c", "echo \"$$ ran $1\"; exit 7", "sh", "--help me"];
    let mut waiting = Process::spawn(&mut program().command(&script), &log);
    let said = || fs::read_to_string(&log).unwrap();
    lab::until("it says how to opt out", || said().contains("sdewan.akraino.org/wait=false"));
    assert!(!said().contains(" ran "));
    fs::write(&file, "10.244.0.1").unwrap();
    assert_eq!(waiting.ends().code(), Some(7));
    assert!(said().contains(&format!("{} ran --help me", waiting.id())), "{}", said());
    program().run(&["wait", &flag, "--", "/absent"]).fails_with("cannot run /absent");
}

/// A process that dies of a signal has no exit code, and a container's first process would not even die.
#[test]
fn wait_handles_each_signal_that_images_name_to_stop_a_container() {
    let folder = tempfile::tempdir().unwrap();
    for signal in ["TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "PWR", "37"] {
        let log = folder.path().join(signal);
        let mut waiting = Process::spawn(&mut program().command(&["wait", "--file=/absent", "--", "true"]), &log);
        lab::until("it waits", || fs::read_to_string(&log).unwrap().contains("waiting until"));
        waiting.signal(signal);
        assert_eq!(waiting.ends().code(), Some(1), "{signal}");
        assert!(fs::read_to_string(&log).unwrap().contains("stopped while waiting"), "{signal}");
    }
}

#[test]
fn wait_runs_its_command_after_a_timeout_only_if_it_fails_open() {
    let run = |flags: &[&str]| program().run(&[&["wait", "--file=/absent"], flags, &["--", "echo", "ran"]].concat());
    assert!(!run(&["--timeout=50ms"]).fails_with("not steered").contains("ran\n"));
    assert_eq!(run(&["--timeout=50ms", "--fail-open"]).succeeds(), "ran\n");
}

#[test]
fn a_missing_or_broken_kubeconfig_names_the_fix_and_shows_no_token() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "users:\n- name: a\n  user: {token: Zq7secret\n").unwrap();
    for command in ["run", "status", "check"] {
        program().env("KUBECONFIG", "/absent").run(&[command]).fails_with("set KUBECONFIG");
        assert!(!program().env("KUBECONFIG", file.path()).run(&[command]).fails_with("near line").contains("Zq7"));
    }
}

#[test]
fn a_bad_flag_or_variable_is_refused_by_name() {
    assert!(program().run(&["run", "-h"]).succeeds().lines().any(|it| it.contains("LEADER_ELECT=] [default: true]")));
    program().run(&["run", "--check-interval=soon"]).fails_with("such as 30, 30s");
    program().env("SDEWAN_SYNC_SECONDARY_CIDRS", "10.0.0.0").run(&["run"]).fails_with("--secondary-cidrs");
    program().run(&["run", "--cnf-namespaces=Edge"]).fails_with("--cnf-namespaces");
    program().run(&["run", "--inject-timeout=soon"]).fails_with("expected never, or a time");
    program().run(&["release"]).fails_with("--keep-rules|--remove-rules");
    program().run(&["explain", "../secrets/x"]).fails_with("expected a Kubernetes name");
    program().run(&["explain", "--to=db.example.com"]).fails_with("host names and IPv6 are not steered");
    program().run(&["check", "-n=../x"]).fails_with("expected a Kubernetes name");
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(program().run(&["completions", shell]).succeeds().contains("all-contexts"), "{shell}");
    }
}

#[test]
fn in_a_pipe_help_has_each_flag_on_one_line() {
    let help = program().run(&["wait", "--help"]).succeeds();
    let line = help.lines().find(|line| line.contains("--file <PATH>  ")).unwrap();
    assert!(line.ends_with("[env: SDEWAN_SYNC_FILE=]"), "{help}");
}

#[test]
fn no_command_aborts_because_its_output_is_closed() {
    let waits = ["wait", "--file=/absent", "--timeout=50ms", "--fail-open"];
    for (arguments, code) in [(&waits[..], 0), (&["apply", "-f", "/absent"], 1), (&["diff", "-f", "/absent"], 2)] {
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        let status = program().command(arguments).stdout(closed.try_clone().unwrap()).stderr(closed).status();
        assert_eq!(status.unwrap().code(), Some(code), "{arguments:?}");
    }
}
