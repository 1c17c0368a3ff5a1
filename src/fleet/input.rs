//! Reads manifests from files, folders and standard input, for each site.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, bail, ensure};

use super::{
    Manifest, Site,
    yaml::{self, MOST_BYTES},
};
use crate::text::{excerpt, joined, printable};

const MOST_OBJECTS: usize = 5000;
const SHOWN_FAULTS: usize = 200;
/// In a path, it stands for each site's name.
const PLACEHOLDER: &str = "{context}";
const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Intent {
    #[default]
    Apply,
    /// What the input lacks is deleted, so no file of it may be empty.
    ApplyAndPrune,
    /// An object need only be named, not be valid.
    Delete,
}

/// One site's manifests: Namespaces first, and the rest in the order given.
pub type Manifests = [Rc<Manifest>];

pub enum Input {
    Shared(Box<Manifests>),
    BySite(HashMap<String, Box<Manifests>>),
}

impl Input {
    /// Fails if anything is wrong with any site's input.
    pub fn read(paths: &[PathBuf], sites: &[Site], namespace: Option<&str>, intent: Intent) -> anyhow::Result<Self> {
        let mut reader = Reader { namespace, intent, ..Reader::default() };
        if !paths.iter().any(|path| path.to_string_lossy().contains(PLACEHOLDER)) {
            return Ok(Self::Shared(reader.manifests(paths)?));
        }
        let mut by_site = HashMap::new();
        for Site { name, .. } in sites {
            let own_paths = paths.iter().map(|path| path_for(name, path)).collect::<Result<Vec<_>, _>>()?;
            let manifests = reader.manifests(&own_paths).with_context(|| format!("context {name:?}"))?;
            by_site.insert(name.clone(), manifests);
        }
        Ok(Self::BySite(by_site))
    }

    pub fn of(&self, site: &Site) -> &Manifests {
        match self {
            Self::Shared(manifests) => manifests,
            Self::BySite(all) => all.get(&site.name).map_or(&[], |manifests| manifests),
        }
    }
}

fn path_for(site: &str, path: &Path) -> anyhow::Result<PathBuf> {
    let Some(pattern) = path.to_str().filter(|text| text.contains(PLACEHOLDER)) else { return Ok(path.into()) };
    let stays_inside = site.split('/').all(|part| !["", ".", ".."].contains(&part));
    ensure!(stays_inside, "the context {site:?} cannot stand for {PLACEHOLDER} in a path; rename it");
    Ok(pattern.replace(PLACEHOLDER, site).into())
}

fn files(source: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !source.is_dir() || source == Path::new("-") {
        return Ok(vec![source.into()]);
    }
    if let Some(name) = KUSTOMIZATIONS.iter().find(|name| source.join(name).is_file()) {
        bail!("it has a {name}; render it, as in `kubectl kustomize {} | sdewan-sync apply -f -`", source.display());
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

/// What one file holds, or several together.
#[derive(Default)]
struct Contents {
    manifests: Vec<Rc<Manifest>>,
    faults: Vec<String>,
    bytes_read: usize,
    bytes_expanded: usize,
}

impl Contents {
    fn check_limits(&self, place: &str) -> anyhow::Result<()> {
        let (most, objects) = (MOST_BYTES >> 20, self.manifests.len() + self.faults.len());
        ensure!(self.bytes_read <= MOST_BYTES, "{place}: the input is over the limit of {most} MiB; split it");
        ensure!(self.bytes_expanded <= MOST_BYTES, "{place}: the input expands past the limit of {most} MiB");
        ensure!(objects <= MOST_OBJECTS, "{place}: over the limit of {MOST_OBJECTS} objects");
        Ok(())
    }

    fn add(&mut self, file: &Self) {
        self.manifests.extend_from_slice(&file.manifests);
        self.faults.extend_from_slice(&file.faults);
        self.bytes_read += file.bytes_read;
        self.bytes_expanded += file.bytes_expanded;
    }
}

#[derive(Default)]
struct Reader<'a> {
    namespace: Option<&'a str>,
    intent: Intent,
    /// A file that several sites use is read and kept once.
    files: HashMap<PathBuf, Contents>,
}

impl Reader<'_> {
    fn manifests(&mut self, sources: &[PathBuf]) -> anyhow::Result<Box<Manifests>> {
        let mut all = Contents::default();
        for source in sources {
            let paths = files(source).with_context(|| format!("cannot read {}", source.display()))?;
            if paths.is_empty() && self.intent == Intent::ApplyAndPrune {
                all.faults.push(holds_nothing(&source.display().to_string()));
            }
            for path in paths {
                all.add(self.file(&path)?);
                all.check_limits(&path.display().to_string())?;
            }
        }
        self.finish(all)
    }

    fn file(&mut self, path: &Path) -> anyhow::Result<&Contents> {
        let key = path.canonicalize().unwrap_or(path.into());
        if !self.files.contains_key(&key) {
            let name = printable(&path.display().to_string());
            let contents = match name.as_str() {
                "-" => self.parse("standard input", std::io::stdin())?,
                _ => self.parse(&name, File::open(path).with_context(|| format!("cannot read {name}"))?)?,
            };
            self.files.insert(key.clone(), contents);
        }
        Ok(&self.files[&key])
    }

    fn parse(&self, name: &str, source: impl Read) -> anyhow::Result<Contents> {
        let (mut file, mut bytes) = (Contents::default(), Vec::new());
        let read = source.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes);
        file.bytes_read = read.with_context(|| format!("cannot read {name}"))?;
        file.check_limits(name)?;
        let syntax_fault = yaml::read(&bytes, |document| {
            file.bytes_expanded += document.bytes.max(document.objects.iter().map(|(_, json)| json.len()).sum());
            file.check_limits(name)?;
            for (line, json) in document.objects {
                let place = format!("{name}:{line}");
                match Manifest::new(place.clone(), serde_json::from_str(&json)?, self.namespace, self.intent) {
                    Ok(manifest) => file.manifests.push(manifest.into()),
                    Err(faults) => {
                        let lines = faults.iter().map(|fault| format!("{place}: {}", excerpt(fault, 8000)));
                        file.faults.push(joined(lines, "\n"));
                    }
                }
                file.check_limits(&place)?;
            }
            Ok(())
        })?;
        file.faults.extend(syntax_fault.map(|fault| format!("{name}{fault}")));
        if file.manifests.is_empty() && file.faults.is_empty() && self.intent == Intent::ApplyAndPrune {
            file.faults.push(holds_nothing(name));
        }
        Ok(file)
    }

    fn finish(&self, Contents { manifests, mut faults, .. }: Contents) -> anyhow::Result<Box<Manifests>> {
        let (mut seen, mut unique) = (HashMap::new(), Vec::new());
        for manifest in &manifests {
            match seen.entry((&manifest.kind.group, &manifest.kind.kind, &manifest.namespace, &manifest.name)) {
                Entry::Vacant(entry) => unique.push(Rc::clone(entry.insert(manifest))),
                Entry::Occupied(earlier) if earlier.get().json == manifest.json || self.intent == Intent::Delete => {}
                Entry::Occupied(earlier) => {
                    faults.push(format!(
                        "{}: {manifest} is at {} too, and differs",
                        manifest.place,
                        earlier.get().place
                    ));
                }
            }
        }
        if faults.len() > SHOWN_FAULTS {
            let more = faults.drain(SHOWN_FAULTS..).count();
            faults.push(format!("and {more} more"));
        }
        ensure!(faults.is_empty(), "the input has faults, so nothing was changed\n{}", faults.join("\n"));
        ensure!(!unique.is_empty(), "the input holds no objects; in a folder, .yaml, .yml and .json files are read");
        unique.sort_by_key(|manifest| !manifest.is_namespace());
        Ok(unique.into())
    }
}

fn holds_nothing(name: &str) -> String {
    format!(
        "{name}: it holds no objects, as after a failed render, and --prune would delete what it held; fill it or remove it"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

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
        let reader = Reader { namespace: Some("default"), ..Reader::default() };
        let manifests = reader.parse("in.yaml", bytes.as_ref()).and_then(|contents| reader.finish(contents));
        let manifests = manifests.map_err(|error| error.to_string())?;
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
            WEB.replace("spec:\n", &format!("spec:\n{}", "  # retired\n".repeat(5000))).into_bytes(),
            WEB.replace("{app: web}", "{<<: [{app: web}, {app: second}], <<: {app: third}}").into_bytes(),
            WEB.replace("{app: web}", "{<<: {app: merged}, app: web}").into_bytes(),
            format!("{WEB}  appNamespace:").into_bytes(),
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
            (format!("a: [{}]", "0,".repeat(250_000)), "250000 nodes"),
            (
                format!("---\n{{kind: List, items: [], a: &a {}, b: [{}]}}\n", "x".repeat(9000), "*a,".repeat(500))
                    .repeat(2),
                "8 MiB",
            ),
            (
                format!("---\n{{kind: List, items: [], status: [&a {}, {}]}}\n", "x".repeat(9000), "*a,".repeat(500))
                    .repeat(2),
                "8 MiB",
            ),
            ("---\n7\n".repeat(MOST_OBJECTS + 1), "5000 objects"),
        ] {
            let fault = read(input).unwrap_err();
            assert!(fault.contains(limit), "{fault}");
        }
    }

    #[test]
    fn what_is_dropped_from_an_export_does_not_count_toward_the_limit_on_nodes() {
        let status = format!("status: {{members: [{}]}}", "m,".repeat(330));
        let item = |n| format!("- {{apiVersion: v1, kind: Pod, metadata: {{name: p{n}}}, {status}}}\n");
        let objects = read(format!("items:\n{}kind: List", joined((0..800).map(item), ""))).unwrap();
        assert_eq!(objects.len(), 800);
        assert_eq!(objects[799], json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p799"}}));
    }

    #[test]
    fn items_of_a_kind_that_is_no_list_are_kept_whole() {
        let menu = json!({"apiVersion": "a.b/v1", "items": [{"status": 1}], "kind": "Menu", "metadata": {"name": "m"}});
        assert_eq!(read(format!("{WEB}---\n---\n{menu}\n---\n{menu}")).unwrap()[1], menu);
    }

    #[test]
    fn every_bad_value_is_named_and_no_pattern_is_shown() {
        let spec = "  destinations: ['fd00::/8', '*.example.com', 10.0.0.0/8]\n  excludedDestinations: [10/8]\n  \
                    appNamespace: Shop\n  network: a/b/c\n  cnfPurpose: x y\n  colour: 1\n  size: 2";
        let fault = read(WEB.replace("app: web", "app: -web") + spec).unwrap_err();
        for word in ["fd00::/8", "*.example.com", "10/8", "Shop", "a/b/c", "x y", "-web", "colour", "size", "IPv4"] {
            assert!(fault.contains(word), "{word}: {fault}");
        }
        assert!(!fault.contains("0-9") && !fault.contains('^'), "{fault}");
    }

    #[test]
    fn a_secret_is_sent_as_data_and_no_fault_shows_its_value() {
        let secret = |fields| read(format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: s}}\n{fields}"));
        let stored = secret("data: {a: b2xk, b: b2xk}\nstringData: {a: new, c: }").unwrap().remove(0);
        assert_eq!((&stored["data"], stored.get("stringData")), (&json!({"a": "bmV3", "b": "b2xk", "c": ""}), None));
        for fields in [
            "stringData: {password: 73914655}",
            "stringData: {password: [73914655]}",
            "stringData: {password: {73914655: a}}",
            "stringData: password=73914655",
            "data: {password: 73914655}",
            "data: [73914655]",
            "stringData: {password: 73914655e999}",
            "stringData: {password: !!int x73914655}",
            "stringData: {password: *73914655}",
            "stringData: {password: 7391465573914655739146557391465573914655}",
        ] {
            let fault = secret(fields).unwrap_err();
            assert!(fault.contains("in.yaml:") && !fault.contains("73914655"), "{fault}");
        }
    }

    #[test]
    fn a_folder_is_refused_if_it_needs_kustomize_or_would_be_pruned_by_an_empty_file() {
        let folder = tempfile::tempdir().unwrap();
        let save = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
        let read = |intent| Input::read(&[folder.path().into()], &[], None, intent).map_err(|it| format!("{it:#}"));
        save("web.yaml", WEB);
        for empty in ["", "# nothing\n---\n", "{kind: List, items: []}"] {
            save("login.yaml", empty);
            assert!(read(Intent::Apply).is_ok());
            assert!(read(Intent::ApplyAndPrune).err().unwrap().contains("login.yaml: it holds no objects"));
        }
        save("kustomization.yaml", "resources: [web.yaml]");
        assert!(read(Intent::Apply).err().unwrap().contains("kubectl kustomize"));
    }
}
