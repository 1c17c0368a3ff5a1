//! Reads what `explain` needs from one site: everything once, and after that only what is still being waited for.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use kube::Client;

use super::{
    Applications, Explanation, Question, Subject, View, Wanted,
    pods::{self, Found},
};
use crate::{
    api::SdewanApplication,
    cluster::{crd, lease::liveness, slim},
    fleet::{Failure, Fault, Link, Site, found},
    inspect::{APPLICATIONS, Reported, path},
    model::{CrdState, Key, Labels},
    text::some_of,
};

/// Status follows a change by up to half a second, and this command often follows one too.
const WAIT_FOR_STATUS: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);
/// The labels of more namespaces or nodes than this are read by one list.
const MOST_SINGLE_READS: usize = 10;

/// What one site answers.
pub enum Answer {
    Pods {
        explanations: Vec<Explanation>,
        /// What holds for the whole site, such as that no controller is at work.
        notes: Vec<String>,
    },
    /// The site has no such pod or workload. The sentence says where it was looked for.
    Absent(String),
}

pub async fn ask(site: &Site, question: &Question) -> anyhow::Result<Answer> {
    let client = site.client_within(question.patience).await.with_context(|| format!("context {:?}", site.name))?;
    let (link, mut notes) = (Link::quiet(&client, question.patience), Vec::new());
    let mut subjects = match pods::find(link, question, &mut notes).await? {
        Found::Pods(subjects) => subjects,
        Found::Absent(cause) => return Ok(Answer::Absent(cause)),
    };
    let home = subjects.first().map(|subject| subject.key.namespace()).or(question.namespace.as_deref());
    let mut applications = list_applications(link, home.unwrap_or(client.default_namespace()), &mut notes).await?;
    notes.extend(read_labels(link, &mut subjects, &applications).await?);
    let absence = why_status_is_stale(&client, question.patience).await;
    notes.extend(absence.clone());

    let (mut answers, start) = (BTreeMap::new(), Instant::now());
    loop {
        let view = View::new(&site.name, &applications, absence.is_some(), &notes);
        let mut awaited = BTreeSet::new();
        subjects.retain(|subject| {
            let answer = match question.wanted {
                Wanted::SteeredThere => question.to.and_then(|to| view.explain_if_sent_to(subject, to)),
                _ => Some(view.explain(subject, question.to)),
            };
            let pending = answer.as_ref().map(Explanation::awaited).unwrap_or_default();
            let is_pending = !pending.is_empty();
            awaited.extend(pending);
            answers.insert(subject.key.clone(), answer);
            is_pending
        });
        if subjects.is_empty() || start.elapsed() > WAIT_FOR_STATUS {
            break;
        }
        tokio::time::sleep(POLL).await;
        // The right to list is not the right to get, and the answers so far are true ones.
        if read_again(link, awaited, &mut applications).await.is_err() {
            break;
        }
        if let [subject] = subjects.as_mut_slice()
            && let Ok(Some(newer)) = pods::read(link, &subject.key).await
        {
            subject.pod = newer.pod;
            read_labels(link, &mut subjects, &applications).await?;
        }
    }
    Ok(Answer::Pods { explanations: answers.into_values().flatten().collect(), notes })
}

async fn read_again(link: Link<'_>, keys: BTreeSet<Key>, applications: &mut Applications) -> Result<(), Failure> {
    for key in keys {
        let object = found(link.get(&format!("{}/{}", path(APPLICATIONS, Some(key.namespace())), key.name())).await)?;
        applications.remove(&key);
        applications.extend(object.map(Reported::of));
    }
    Ok(())
}

async fn why_status_is_stale(client: &Client, patience: Duration) -> Option<String> {
    let definition = crd::Definition::of::<SdewanApplication>();
    match tokio::time::timeout(patience, definition.state(client)).await {
        Ok(Ok(CrdState::Unfit)) => Some(format!("The CRD {}.", crd::meaning(CrdState::Unfit))),
        _ => liveness(client).await.absence(),
    }
}

async fn list_applications(link: Link<'_>, namespace: &str, notes: &mut Vec<String>) -> anyhow::Result<Applications> {
    let mut applications = Applications::new();
    let mut add = |object| {
        applications.extend([Reported::of(object)]);
        Ok(())
    };
    let mut listed = link.each(&path(APPLICATIONS, None), &mut add).await;
    if listed.as_ref().is_err_and(|failure| failure.is(403)) {
        notes.push(format!("You may list applications only in {namespace}; one elsewhere may select the pod too."));
        listed = link.each(&path(APPLICATIONS, Some(namespace)), &mut add).await;
    }
    listed.map(|()| applications).map_err(|failure: Failure| match failure.is(404) {
        true => Fault::missing_crd().into(),
        false => anyhow!("cannot list the applications: {}", Fault::from(failure)),
    })
}

/// Reads the labels of namespaces and nodes, if some application selects by those. Returns notes on the unreadable ones.
async fn read_labels(
    link: Link<'_>,
    subjects: &mut [Subject],
    applications: &Applications,
) -> Result<Vec<String>, Fault> {
    let scopes = || applications.values().filter_map(|reported| reported.application.scope());
    let mut notes = Vec::new();
    if scopes().any(|scope| scope.namespaces.is_some()) {
        let names = subjects.iter().map(|subject| subject.key.namespace().to_owned()).collect();
        let labels = labels_of(link, "namespaces", names, &mut notes).await?;
        for subject in subjects.iter_mut() {
            subject.namespace_labels = labels.get(subject.key.namespace()).cloned();
        }
    }
    if scopes().any(|scope| scope.nodes.is_some()) {
        let names = subjects.iter().filter_map(|subject| Some(subject.pod.node.as_ref()?.name().to_owned())).collect();
        let labels = labels_of(link, "nodes", names, &mut notes).await?;
        for subject in subjects {
            subject.node_labels = subject.pod.node.as_ref().and_then(|node| labels.get(node.name())).cloned();
        }
    }
    Ok(notes)
}

async fn labels_of(
    link: Link<'_>,
    plural: &str,
    names: BTreeSet<String>,
    notes: &mut Vec<String>,
) -> Result<BTreeMap<String, Labels>, Fault> {
    let (collection, mut labels) = (path(("/api/v1", plural), None), BTreeMap::new());
    // Only the metadata is decoded, so a namespace's type serves for a node too.
    let mut add = |object: slim::Namespace| {
        labels.insert(slim::key(&object).name().to_owned(), object.project());
        Ok(())
    };
    if names.len() > MOST_SINGLE_READS && link.each_if_allowed(&collection, &mut add).await? {
        return Ok(labels);
    }
    let mut hidden = Vec::new();
    for name in names {
        match found(link.get(&format!("{collection}/{name}")).await) {
            Err(failure) if failure.is(403) => hidden.push(name),
            object => object?.map_or(Ok(()), &mut add)?,
        }
    }
    if !hidden.is_empty() {
        notes.push(format!(
            "You may not read the {plural} {}. An application that selects by their labels is known to select only \
             the pods that its status lists.",
            some_of(&hidden)
        ));
    }
    Ok(labels)
}
