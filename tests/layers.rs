//! The folders under `src` are stages, and each uses only those that docs/architecture.md allows it.

#![cfg(test)]

use std::{collections::BTreeSet, fs};

/// Each uses only folders before it, so no two use each other. All may use `text`.
const MAY_USE: [(&str, &[&str]); 14] = [
    ("model", &[]),
    ("api", &["model"]),
    ("agent", &["api"]),
    ("cluster", &["api", "model"]),
    ("index", &["model"]),
    ("plan", &["model"]),
    ("cnf", &["model"]),
    ("go_ahead", &[]),
    ("replica", &["plan", "cnf", "model"]),
    ("report", &["api", "cluster", "go_ahead", "model"]),
    ("observe", &["model"]),
    ("inject", &["api", "cluster", "go_ahead", "model", "observe"]),
    ("fleet", &["api", "cluster", "index", "model"]),
    ("inspect", &["api", "cluster", "cnf", "fleet", "index", "inject", "model", "plan", "report"]),
];

/// The first word of each path that begins with `crate::`, and of each branch where it opens a brace.
fn roots(source: &str) -> Vec<String> {
    let mut roots = Vec::new();
    for path in source.split("crate::").skip(1) {
        let mut depth = 0;
        let outermost = path.strip_prefix('{').map_or(path.split(',').take(1).collect::<String>(), |branches| {
            let with_depth = branches.chars().map(|c| {
                depth += i32::from(c == '{') - i32::from(c == '}');
                (c, depth)
            });
            with_depth.take_while(|&(_, depth)| depth >= 0).filter(|&(_, depth)| depth == 0).map(|(c, _)| c).collect()
        });
        let is_in_name = |c: &char| c.is_ascii_lowercase() || *c == '_';
        roots.extend(outermost.split(',').map(|it| it.trim().chars().take_while(is_in_name).collect()));
    }
    roots
}

#[test]
fn each_folder_uses_only_the_stages_that_it_may() {
    let mut crossings = BTreeSet::new();
    for (folder, allowed) in MAY_USE {
        let files = glob::glob(&format!("{}/src/{folder}/**/*.rs", env!("CARGO_MANIFEST_DIR"))).unwrap().flatten();
        for file in files.filter(|file| !file.iter().any(|part| part == "tests" || part == "tests.rs")) {
            let source = fs::read_to_string(&file).unwrap();
            let used = roots(source.split("#[cfg(test)]\nmod tests {").next().unwrap());
            let is_allowed = |root: &str| allowed.contains(&root) || [folder, "text", ""].contains(&root);
            crossings.extend(used.into_iter().filter(|root| !is_allowed(root)).map(|root| (file.clone(), root)));
        }
    }
    assert_eq!(crossings, BTreeSet::new());
    assert_eq!(roots("use crate::{a::{b, c}, d};\nf(crate::e_f::F, g)"), ["a", "d", "e_f"]);
}
