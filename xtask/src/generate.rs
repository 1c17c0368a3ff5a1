//! The files that are made from others.

use std::{fs, path::Path};

use lab::{Program, project_root, tools::render_chart};

const CHARTS_CRDS: &str = "deploy/helm/sdewan-sync/files/crd.yaml";
const KUSTOMIZE_BASE: &str = "config/default/chart.yaml";

pub fn run(binary: &Path) {
    let crds = Program::new(binary).run(&["crd"]).succeeds();
    fs::write(project_root().join(CHARTS_CRDS), &crds).unwrap();
    for crd in crds.split("---\n") {
        let parsed: serde_json::Value = serde_saphyr::from_str(crd).unwrap();
        let plural = parsed["spec"]["names"]["plural"].as_str().unwrap();
        fs::write(project_root().join(format!("crds/{plural}.yaml")), crd).unwrap();
    }
    let header = "# Made from deploy/helm/sdewan-sync by `cargo xtask generate`. Change it in an overlay.\n";
    fs::write(project_root().join(KUSTOMIZE_BASE), format!("{header}{}", render_chart())).unwrap();
}
