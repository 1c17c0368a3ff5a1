//! `diff`: what `apply` would change, with sites that have the same result shown once.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::{self, Write},
    process::ExitCode,
};

use super::{
    apply,
    sites::{self, Stream},
};
use crate::{
    fleet::{self, Pace, Spool, Visit, apply::Apply, diff::Diff},
    text::{joined, printable},
};

type Results<'a> = Vec<(&'a str, Diff)>;

pub async fn run(args: apply::Args) -> anyhow::Result<ExitCode> {
    let (apply, sites) = (Apply { dry_run: true, ..args.read()? }, args.sites.load()?);
    let (spool, diffs) = (Spool::default(), RefCell::new(HashMap::new()));
    let compare = async |visit: &Visit<'_>| {
        let diff = fleet::diff::on(&apply, visit).await?;
        diffs.borrow_mut().insert(visit.site.name.clone(), diff);
        Ok(String::new())
    };
    // Nothing is written, so one site's failure is no reason to leave out the others.
    let pace = Pace { timeout: args.timeout, max_parallel: None };
    let outcome = sites::visit(&sites, pace, &spool, Stream::Error, compare).await;
    let mut diffs = diffs.take();
    let results: Results = sites.iter().filter_map(|site| Some((&*site.name, diffs.remove(&site.name)?))).collect();
    let differs = results.iter().any(|(_, diff)| !diff.changes.is_empty());
    for same in grouped(results, |one, other| one.changes == other.changes) {
        print(same, &spool)?;
    }
    outcome.map(|()| ExitCode::from(u8::from(differs)))
}

/// In the order in which each result first appears.
fn grouped(results: Results, is_same: impl Fn(&Diff, &Diff) -> bool) -> Vec<Results> {
    let mut groups: Vec<Results> = Vec::new();
    for result in results {
        match groups.iter_mut().find(|group| is_same(&group[0].1, &result.1)) {
            Some(group) => group.push(result),
            None => groups.push(vec![result]),
        }
    }
    groups
}

/// Sites with the same changes, whose pods may still differ.
fn print(sites: Results, spool: &Spool) -> io::Result<()> {
    let show = |line: String| writeln!(io::stdout(), "{}", printable(&line));
    let names = |sites: &Results| joined(sites.iter().map(|(name, _)| name), ", ");
    if sites[0].1.changes.is_empty() {
        return show(format!("{}: no change", names(&sites)));
    }
    show(format!("{}:", names(&sites)))?;
    for &change in &sites[0].1.changes {
        spool.get::<String>(change)?.lines().try_for_each(|line| show(format!("  {line}")))?;
    }
    let effects = grouped(sites, |one, other| one.effect.is_like(&other.effect));
    for same in &effects {
        show(match (effects.len(), same.len()) {
            (1, 1) => "  Effect:".into(),
            (1, _) => "  Effect on each, with examples from the first:".into(),
            (_, 1) => format!("  Effect on {}:", names(same)),
            _ => format!("  Effect on each of {}, with examples from the first:", names(same)),
        })?;
        same[0].1.effect.lines().iter().try_for_each(|line| show(format!("    {line}")))?;
    }
    Ok(())
}
