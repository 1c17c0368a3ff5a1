//! The steps of docs/operating.md that keep the release installed.

use lab::{
    cnf::{MAIN_TABLE, WAN_TABLE},
    node::Edge,
    tools::from_the_manual,
    until_it,
};
use serde_json::json;

use crate::{ENDLESS, FAR, all_in_sync, goes_by, on_the_node, start_the_controller, stop_the_controller, tables};

#[test]
fn no_packet_leaks_through_the_manuals_upgrade_rollback_backup_and_restore() {
    on_the_node(|edge| {
        let step = |words| from_the_manual("operating.md", words);
        edge.create("shop", Edge::sender("steady", ENDLESS, FAR, json!({})));
        goes_by(edge, "steady", WAN_TABLE);

        let image = edge.shell("ctr --namespace=k8s.io images list --quiet | grep localhost/sdewan-sync");
        edge.shell(&format!("ctr --namespace=k8s.io images tag {} localhost/sdewan-sync:TAG", image.trim()));
        edge.shell(&step("helm upgrade"));
        edge.shell(&step("helm rollback"));

        edge.shell(&format!("cd; {}", step("> applications.yaml")));
        stop_the_controller(edge);
        edge.shell("sdewan-sync release --keep-rules; kubectl delete sdewanapplications --all");
        edge.shell(&format!("cd; {}", step("kubectl create")));
        start_the_controller(edge);
        all_in_sync(edge);
        goes_by(edge, "steady", WAN_TABLE);
        assert_eq!(tables(edge, "steady"), [WAN_TABLE]);
    });
}

#[test]
fn the_manuals_release_pod_runs_restricted_and_only_once_the_controller_has_stopped() {
    on_the_node(|edge| {
        edge.create("shop", Edge::sender("released", ENDLESS, FAR, json!({})));
        goes_by(edge, "released", WAN_TABLE);
        edge.shell("kubectl label namespace sdewan-system pod-security.kubernetes.io/enforce=restricted");
        let privileged = ["run", "probe", "--namespace=sdewan-system", "--image=none", "--dry-run=server"];
        until_it("the level is enforced", || edge.run("kubectl", &privileged), |ran| !ran.success);

        let release = from_the_manual("operating.md", "kubectl run release").replace("REGISTRY", "localhost");
        edge.run("sh", &["-c", &release]).fails_with("still running");
        stop_the_controller(edge);
        edge.shell(&release);
        goes_by(edge, "released", MAIN_TABLE);
        start_the_controller(edge);
        goes_by(edge, "released", WAN_TABLE);
    });
}
