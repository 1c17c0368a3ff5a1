//! Reads manifests from files, folders and standard input.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use serde_saphyr::{Options, Spanned, UserMessageFormatter};

use super::Manifest;
use crate::text::{excerpt, joined, printable};

/// Of all the input together, both as it is read and once its aliases are expanded.
const MOST_BYTES: usize = 8 << 20;
const MOST_OBJECTS: usize = 5000;
const MOST_DEPTH: usize = 64;
/// For each document.
const MOST_NODES_FROM_ALIASES: usize = 50_000;
const SHOWN_FAULTS: usize = 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Intent {
    #[default]
    Apply,
    /// An object need only be named, not be valid.
    Delete,
}

/// Namespaces come first, and the rest in the order given. Fails if anything is wrong with any of them.
pub fn read_manifests(sources: &[PathBuf], namespace: Option<&str>, intent: Intent) -> anyhow::Result<Vec<Manifest>> {
    let mut input = Input { namespace, intent, ..Input::default() };
    for source in sources {
        if source == Path::new("-") {
            input.read("standard input", std::io::stdin())?;
            continue;
        }
        for path in files(source).with_context(|| format!("cannot read {}", source.display()))? {
            let name = printable(&path.display().to_string());
            input.read(&name, File::open(&path).with_context(|| format!("cannot read {name}"))?)?;
        }
    }
    input.finish()
}

fn files(source: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !source.is_dir() {
        return Ok(vec![source.into()]);
    }
    let is_manifest = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end)) && !path.is_dir()
    };
    let mut paths = source.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(is_manifest);
    paths.sort();
    Ok(paths)
}

fn options() -> Options {
    serde_saphyr::options! {
        // As kubectl reads `defaultMode: 0644`.
        legacy_octal_numbers: true,
        // A snippet could show a Secret.
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_NODES_FROM_ALIASES },
        budget: serde_saphyr::budget! {
            max_depth: MOST_DEPTH,
            max_total_scalar_bytes: MOST_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    }
}

fn syntax_fault(name: &str, error: &serde_saphyr::Error) -> String {
    let place = error.location().map_or(name.into(), |location| format!("{name}:{}", location.line()));
    let cause = excerpt(&error.render_with_formatter(&UserMessageFormatter), 400);
    if !cause.contains("too large or too complex") {
        return format!("{place}: {cause}");
    }
    format!(
        "{place}: {cause}; a document may nest {MOST_DEPTH} levels, take {MOST_NODES_FROM_ALIASES} nodes from aliases \
         and expand to {} MiB",
        MOST_BYTES >> 20
    )
}

#[derive(Deserialize)]
struct ItemLines {
    items: Vec<Spanned<IgnoredAny>>,
}

#[derive(Default)]
struct Input<'a> {
    namespace: Option<&'a str>,
    intent: Intent,
    bytes_read: usize,
    bytes_expanded: usize,
    manifests: Vec<Manifest>,
    faults: Vec<String>,
}

impl Input<'_> {
    fn read(&mut self, name: &str, source: impl Read) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        let read = source.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes);
        self.bytes_read += read.with_context(|| format!("cannot read {name}"))?;
        ensure!(
            self.bytes_read <= MOST_BYTES,
            "{name}: the input is over the limit of {} MiB; split it",
            MOST_BYTES >> 20
        );

        let (mut for_values, mut for_lines) = (bytes.as_slice(), bytes.as_slice());
        let mut item_lines = serde_saphyr::read_with_options::<_, ItemLines>(&mut for_lines, options());
        let mut passed_over = 0;
        for document in serde_saphyr::read_with_options::<_, Spanned<Value>>(&mut for_values, options()) {
            let Spanned { mut value, referenced, .. } = match document {
                Ok(document) => document,
                Err(error) => {
                    // Text that was copied from a web page has them, and they look like any other space.
                    let is_pasted = String::from_utf8_lossy(&bytes).contains('\u{a0}');
                    let hint = if is_pasted { "; the file has no-break spaces (U+00A0), so retype them" } else { "" };
                    self.faults.push(syntax_fault(name, &error) + hint);
                    break;
                }
            };
            let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
            if let Some(items) = value.get_mut("items").filter(|_| is_list).and_then(Value::as_array_mut) {
                let lines = item_lines.nth(std::mem::take(&mut passed_over)).and_then(Result::ok);
                for (position, item) in items.drain(..).enumerate() {
                    let line = lines
                        .as_ref()
                        .and_then(|lines| lines.items.get(position))
                        .map_or(referenced, |it| it.referenced);
                    self.add(format!("{name}:{}", line.line()), item)?;
                }
            } else {
                passed_over += 1;
                self.add(format!("{name}:{}", referenced.line()), value)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, place: String, object: Value) -> anyhow::Result<()> {
        self.bytes_expanded += object.to_string().len();
        ensure!(
            self.bytes_expanded <= MOST_BYTES,
            "{place}: the input expands past the limit of {} MiB",
            MOST_BYTES >> 20
        );
        ensure!(
            self.manifests.len() + self.faults.len() < MOST_OBJECTS,
            "{place}: over the limit of {MOST_OBJECTS} objects"
        );
        match Manifest::new(place.clone(), object, self.namespace, self.intent) {
            Err(fault) => self.faults.push(format!("{place}: {}", excerpt(&fault, 400))),
            Ok(manifest) => match self.manifests.iter().find(|earlier| earlier.is_same_object(&manifest)) {
                None => self.manifests.push(manifest),
                Some(earlier) if earlier.json == manifest.json || self.intent == Intent::Delete => {}
                Some(earlier) => {
                    self.faults.push(format!("{place}: {manifest} is at {} too, and differs", earlier.place))
                }
            },
        }
        Ok(())
    }

    fn finish(mut self) -> anyhow::Result<Vec<Manifest>> {
        if !self.faults.is_empty() {
            let more = self.faults.len().checked_sub(SHOWN_FAULTS + 1).map(|more| format!("and {} more", more + 1));
            let faults = joined(self.faults.into_iter().take(SHOWN_FAULTS).chain(more), "\n");
            bail!("the input has faults, so nothing was changed\n{faults}");
        }
        ensure!(
            !self.manifests.is_empty(),
            "the input holds no objects; in a folder, .yaml, .yml and .json files are read"
        );
        self.manifests.sort_by_key(|manifest| !manifest.is_namespace());
        Ok(self.manifests)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const WEB: &str = "apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: web
  labels: {sdewanPurpose: cnf1}
spec:
  podSelector: {matchLabels: {app: web}}
";

    fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Value>, String> {
        let mut input = Input { namespace: Some("default"), ..Input::default() };
        let manifests =
            input.read("in.yaml", bytes.as_ref()).and_then(|()| input.finish()).map_err(|error| error.to_string())?;
        Ok(manifests.into_iter().map(|manifest| serde_json::from_slice(&manifest.json).unwrap()).collect())
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_the_clean_one() {
        let clean = read(WEB).unwrap();
        let windows = format!("\u{feff}---\n# web\n{WEB}---\n\n---\n# nothing\n").replace('\n', "\r\n");
        let mut exported = clean[0].clone();
        exported["status"] = json!({"state": "In Sync"});
        for (field, value) in [
            ("uid", json!("1")),
            ("resourceVersion", json!("7")),
            ("managedFields", json!([{}])),
            ("finalizers", json!([crate::api::FINALIZER])),
            ("annotations", json!({"kubectl.kubernetes.io/last-applied-configuration": "{}"})),
        ] {
            exported["metadata"][field] = value;
        }
        let list = json!({"apiVersion": "v1", "kind": "List", "items": [exported]});
        for variant in [
            windows.clone().into_bytes(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            WEB.replace("name: web", "name: &it web").replace("app: web", "app: *it").into_bytes(),
            format!("{WEB}---\n{WEB}").into_bytes(),
            serde_json::to_string_pretty(&list).unwrap().replace("  ", "\t").into_bytes(),
            serde_saphyr::to_string(&list).unwrap().into_bytes(),
        ] {
            assert_eq!(read(&variant).as_ref(), Ok(&clean), "{}", String::from_utf8_lossy(&variant));
        }
    }

    #[test]
    fn a_table_may_be_written_with_a_point() {
        assert_eq!(read(format!("{WEB}  routingTable: 40.0")).unwrap()[0]["spec"]["routingTable"], json!(40));
    }

    #[test]
    fn namespaces_come_first_and_octal_is_read_as_kubectl_does() {
        let objects =
            read(format!("{WEB}---\napiVersion: v1\nkind: Namespace\nmetadata: {{name: shop}}\nmode: 0644")).unwrap();
        assert_eq!((&objects[0]["mode"], &objects[1]["kind"]), (&json!(420), &json!("SdewanApplication")));
    }

    #[test]
    fn a_fault_is_given_with_its_file_line_and_cause() {
        let second = |document: &str| format!("{}---\n{document}", WEB.replace("name: web", "name: first"));
        for (input, place, cause) in [
            (second("a: [\nb"), "in.yaml:", "["),
            (second("kind: Pod\nkind: Pod"), "in.yaml:10:", "duplicate"),
            (second("just words"), "in.yaml:9:", "not a Kubernetes object"),
            (second("apiVersion: v1\nkind: Pod"), "in.yaml:9:", "metadata.name"),
            (second("kind: List\nitems:\n- {kind: Pod}\n- 7"), "in.yaml:12:", "not a Kubernetes object"),
            (second(&WEB.replace("matchLabels", "matchLables")), "in.yaml:9:", "spec.podSelector.matchLables"),
            (second(&WEB.replace("app: web", "app: 1")), "in.yaml:9:", "expected a string"),
            (
                second(&format!("{WEB}  namespaceSelector: {{matchExpressions: [{{key: a}}]}}")),
                "in.yaml:9:",
                "[0]: missing",
            ),
            (second(&WEB.replace("kind: ", "kind:\u{a0}")), "in.yaml:", "no-break spaces"),
            (second(&format!("{WEB}  routingTable: '40'")), "in.yaml:9:", "routingTable: expected a whole number"),
            (second(&format!("{WEB}  routingTable: 40.5")), "in.yaml:9:", "routingTable: expected a whole number"),
            (second(&format!("{WEB}  destinations:")), "in.yaml:9:", "spec.destinations"),
            (second(&WEB.replace("cnf1", "yes")), "in.yaml:9:", "quote"),
            (second(&WEB.replace("name: web", "name: ../web")), "in.yaml:9:", "metadata.name"),
            (second(&WEB.replace("name: web", "name: Web")), "in.yaml:9:", "metadata.name"),
            (second(&WEB.replace("name: web", "name: -web")), "in.yaml:9:", "metadata.name"),
            (second(&WEB.replace("app: web", "a/b/c: web")), "in.yaml:9:", "a/b/c\" is malformed"),
            (second(&WEB.replace("app: web", &format!("app: {}", "x".repeat(64)))), "in.yaml:9:", "longer than 63"),
            (second(&WEB.replace("cnf1", "a b")), "in.yaml:9:", "metadata.labels.sdewanPurpose"),
            (second(&format!("{WEB}  appNamespace: -x")), "in.yaml:9:", "spec.appNamespace"),
            (second(&WEB.replace("labels:", "lables:")), "in.yaml:9:", "metadata.lables is not"),
            (second(&format!("{WEB}appNamespace: shop")), "in.yaml:9:", "indentation"),
            (second(&WEB.replace("v1alpha1", "v1")), "in.yaml:9:", "apiVersion"),
            (second(&WEB.replace("name: web", "name: web\n  namespace: shop")), "in.yaml:9:", "-n default"),
            (second(&WEB.replace("web", "first")), "in.yaml:9:", "in.yaml:1 too"),
        ] {
            let fault = read(&input).unwrap_err();
            assert!(fault.contains(place) && fault.contains(cause), "{fault}");
        }
    }

    #[test]
    fn input_past_a_limit_is_refused() {
        let laughs = (1..10).map(|n| format!("a{n}: &a{n} [{}]", vec![format!("*a{}", n - 1); 10].join(",")));
        let long_alias = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), ["*a"; 2000].join(","));
        for (input, limit) in [
            ("#".repeat(MOST_BYTES + 1), "8 MiB"),
            ("[".repeat(100) + &"]".repeat(100), "nest 64 levels"),
            (format!("a0: &a0 x\n{}", joined(laughs, "\n")), "alias"),
            (long_alias, "expand to 8 MiB"),
            ("---\n7\n".repeat(MOST_OBJECTS + 1), "5000 objects"),
        ] {
            let fault = read(input).unwrap_err();
            assert!(fault.contains(limit), "{fault}");
        }
    }
}
