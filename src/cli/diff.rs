//! `diff`: what `apply` would change. Each site is shown as it is done, and what sites have in common only once.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io,
    process::ExitCode,
};

use super::{
    apply, say,
    sites::{Display, Stream},
};
use crate::fleet::{self, Pace, Spool, Stored, Visit, apply::Apply, diff::Diff};

pub async fn run(args: apply::Args) -> anyhow::Result<ExitCode> {
    let (apply, sites) = args.read()?;
    let (apply, display) = (Apply { dry_run: true, ..apply }, Display::new(sites.len(), Stream::Error)?);
    let (spool, shown, differs) = (Spool::default(), RefCell::new(Shown::default()), Cell::new(false));
    let compare = async |visit: &Visit<'_>| {
        let diff = fleet::diff::on(&apply, visit).await?;
        differs.set(differs.get() || !diff.changes.is_empty());
        let lines = shown.borrow_mut().lines(&visit.site.name, &diff, &spool)?;
        display.suspend(|| lines.iter().for_each(|line| say(line)));
        Ok(String::new())
    };
    // Nothing is written, so one site's failure is no reason to leave out the others.
    display.visit(&sites, Pace { timeout: args.timeout, max_parallel: None }, &spool, compare).await?;
    Ok(ExitCode::from(u8::from(differs.get())))
}

/// By digest, the first site that had each list of changes, and the first that had each effect with it.
#[derive(Default)]
struct Shown {
    changes: HashMap<u64, String>,
    effects: HashMap<(u64, u64), String>,
}

impl Shown {
    fn lines(&mut self, site: &str, diff: &Diff, spool: &Spool) -> io::Result<Vec<String>> {
        if diff.changes.is_empty() {
            return Ok(vec![format!("{site}: no change")]);
        }
        let changes = spool.digest(&format!("{:?}", diff.changes));
        let effect = spool.digest(&format!("{}{}", diff.effect.summary(), diff.harms.len()));
        let first = self.effects.entry((changes, effect)).or_insert(site.into());
        if first != site {
            return Ok(vec![format!("{site}: the same as {first}")]);
        }
        let first = self.changes.entry(changes).or_insert(site.into());
        let mut lines = match first == site {
            true => changed_objects(site, &diff.changes, spool)?,
            false => vec![format!("{site}: the same changes as {first}")],
        };
        lines.push("  Effect:".into());
        lines.extend(diff.effect.lines().iter().map(|line| format!("    {line}")));
        if !diff.harms.is_empty() {
            lines.push("  Refused by apply, unless it is given --allow-unsteering:".into());
            lines.extend(diff.harms.iter().map(|harm| format!("    {harm}")));
        }
        Ok(lines)
    }
}

fn changed_objects(site: &str, changes: &[Stored], spool: &Spool) -> io::Result<Vec<String>> {
    let mut lines = vec![format!("{site}:")];
    for &change in changes {
        lines.extend(spool.get::<String>(change)?.lines().map(|line| format!("  {line}")));
    }
    Ok(lines)
}
