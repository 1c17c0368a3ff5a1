//! The files that are made from others.

use std::{fs, path::Path};

use lab::{Program, project_root, tools::render_chart};

const CRD_COPIES: [&str; 2] = ["crds/sdewanapplications.yaml", "deploy/helm/sdewan-sync/files/crd.yaml"];
const KUSTOMIZE_BASE: &str = "config/default/chart.yaml";

pub fn run(binary: &Path) {
    let crd = Program::new(binary).run(&["crd"]).succeeds();
    CRD_COPIES.into_iter().for_each(|path| fs::write(project_root().join(path), &crd).unwrap());
    let header = "# Made from deploy/helm/sdewan-sync by `cargo xtask generate`. Change it in an overlay.\n";
    fs::write(project_root().join(KUSTOMIZE_BASE), format!("{header}{}", render_chart())).unwrap();
}
