//! The older CNFs.

use lab::{
    cnf::{Generation, Options},
    ip,
};
use serde_json::json;

use crate::running_with;

#[test]
fn the_file_generation_serves_many_applications_beside_someone_elses_list() {
    let (site, cnf, _controller) = running_with(Options::of(Generation::File), &[], [1, 2]);
    assert_eq!(site.status("web")["replicas"][0]["cnfGeneration"], "file");
    cnf.router().add_list("theirs", [ip(99)]);
    for (n, name) in [(11, "api"), (12, "db")] {
        site.pod_with(name, n, json!({"metadata": {"labels": {"app": name}}}));
        site.app_with(name, json!({"spec": {"podSelector": {"matchLabels": {"app": name}}}}));
    }
    cnf.steers([1, 2, 11, 12, 99]);
    site.delete_pod("web-1");
    site.delete_app("api");
    cnf.steers([2, 12, 99]);
    cnf.never_dropped([2, 12, 99]);
    assert_eq!(cnf.router().lists(), [("theirs".into(), ip(99).to_string())]);
}

#[test]
fn the_oldest_generation_gets_one_list_and_status_says_what_that_costs() {
    let (site, cnf, _controller) = running_with(Options::of(Generation::Oldest), &[], 1..4);
    assert_eq!(site.status("web")["replicas"][0]["notes"][0]["reason"], "ListsOnly");
    site.delete_pod("web-1");
    site.pod("web-4", 4);
    cnf.steers(2..5);
    assert_eq!(cnf.router().lists().len(), 1);

    cnf.router().add_list("theirs", [ip(99)]);
    site.pod("web-5", 5);
    site.reports("web", "ListBlocked");
    site.restart_container(&cnf, || {});
    cnf.steers(2..6);
    site.delete_app("web");
    assert!(cnf.steered().is_empty());
}

#[test]
fn the_oldest_generation_is_first_written_when_ready_and_kept_up_when_it_turns_unready() {
    let (site, cnf, _controller) = running_with(Options::of(Generation::Oldest), &[], [1]);
    site.restart_container(&cnf, || {
        site.reports("web", "NoReadyReplica");
        site.app("passing");
        site.reports("passing", "NoReadyReplica");
        site.delete_app("passing");
    });
    cnf.steers([1]);
    site.set_ready(&cnf, false);
    site.pod("web-2", 2);
    cnf.steers([1, 2]);

    cnf.router().add_list("theirs", [ip(99)]);
    site.delete(&lab::app_path("web"));
    site.status_says("web", "holds one that is not ours");
}
