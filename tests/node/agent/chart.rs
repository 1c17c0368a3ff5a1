//! The agent as the chart installs it.

use lab::tools::from_the_manual;

use super::on_two_nodes;

#[test]
fn the_agents_token_can_write_only_its_status_and_its_pods_are_not_the_controllers() {
    on_two_nodes(|lab| {
        let agent = "--as=system:serviceaccount:sdewan-system:sdewan-sync-agent";
        let may = |what| lab.run("sh", &["-c", &format!("kubectl auth can-i {agent} {what}")]).success;
        assert!(may("-n sdewan-system patch sdewannodes --subresource=status"));
        for what in [
            "-n sdewan-system patch sdewannodes",
            "-n sdewan-system get secrets",
            "-n shop patch pods",
            "-n shop patch pods --subresource=status",
            "-n default patch sdewanapplications --subresource=status",
        ] {
            assert!(!may(what), "{what}");
        }
        assert_eq!(lab.shell("kubectl get pods -n sdewan-system -l app.kubernetes.io/name=sdewan-sync -o name"), "");

        let policy = from_the_manual("security.md", "let-the-link-through");
        lab.shell(&format!("kubectl create --dry-run=server -f - <<'END'\n{policy}END"));
        let template =
            |values| lab.run("helm", &["template", "deploy/helm/sdewan-sync", "--set=agent.enabled=true", values]);
        template("--set=agent.port=4790").fails_with("needs agent.clusterCidrs");
        template("--set=agent.port=4789,agent.clusterCidrs={10.244.0.0/16}").fails_with("port");
    });
}
