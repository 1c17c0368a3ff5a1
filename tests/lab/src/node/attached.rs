//! The two nodes with the controller at work, and the attached application `web`.

use std::fs;

use serde_json::{Value, json};

use super::{APPLICATIONS, CNF_PODS, NODES, Pod, TwoNodes, far_end, has_condition};
use crate::{manifest_of_app, manifest_of_route, until, until_it};

const ROUTES: &str = "/apis/batch.sdewan.akraino.org/v1alpha1/namespaces/default/sdewanroutes";
const CONTROLLERS: &str = "/api/v1/namespaces/sdewan-system/pods?labelSelector=app.kubernetes.io/name=sdewan-sync";

impl TwoNodes {
    /// `web` attaches the pods of `shop` that have `app=web`, for the branch. The controller runs on the first node.
    pub fn start_attached() -> Self {
        let nodes = Self::start(&format!(r#"--set-json='nodeSelector={{"kubernetes.io/hostname": "{}"}}'"#, NODES[0]));
        nodes.admits_pods();
        nodes.post(ROUTES, manifest_of_route("wan", &json!({})));
        let spec = json!({"appNamespace": "shop", "attach": true, "destinations": [far_end::RANGES[0]]});
        nodes.post(APPLICATIONS, manifest_of_app("web", &json!({"spec": spec})));
        nodes.replicas();
        nodes.is_attached();
        nodes
    }

    pub fn web(&self) -> Value {
        self.get(&format!("{APPLICATIONS}/web")).unwrap_or_default()
    }

    #[track_caller]
    pub fn is_attached(&self) {
        let holds = |web: &Value| ["Ready", "Attached"].iter().all(|kind| has_condition(web, kind));
        until_it("web is attached", || self.web(), holds);
    }

    pub fn controller(&self) -> Pod {
        let ready =
            || self.list(CONTROLLERS).iter().filter(|it| has_condition(it, "Ready")).find_map(|it| self.enter(it));
        until_it("the controller is ready", ready, Option::is_some).unwrap()
    }

    /// Replaces both replicas, and waits until the old ones are gone.
    pub fn roll_out(&self) {
        let old = self.replicas();
        self.shell("kubectl rollout restart deployment/cnf1");
        let is_old = |pod: &Value| old.iter().any(|it| pod["metadata"]["uid"] == it.uid);
        until("the old replicas are gone", || !self.list(CNF_PODS).iter().any(is_old));
        self.replicas();
    }

    /// The datagrams whose text starts so, each as its words. The last two are the far end and the source.
    pub fn datagrams(&self, start: &str) -> Vec<Vec<String>> {
        let log = fs::read_to_string(self.packet_log()).unwrap();
        let lines = log.split_inclusive('\n').filter(|line| line.starts_with(start) && line.ends_with('\n'));
        lines.map(|line| line.split_whitespace().map(String::from).collect()).collect()
    }
}
