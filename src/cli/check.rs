//! `check`: a line for each finding on each site.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use futures::{StreamExt, stream};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::{Output, sites::Sites, table};
use crate::{
    fleet::{Site, Spool},
    inspect::check::{self, Finding, Severity},
    text::{counted, printable, printable_json},
};

/// Fewer than for `status`, since each site's applications and held pods are in memory while it is checked.
const SITES_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The form of the findings
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Output,

    /// How long a site may take to answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    sites: Sites,
}

#[derive(Serialize)]
struct Item<'a> {
    site: &'a str,
    #[serde(flatten)]
    finding: &'a Finding,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let (sites, spool) = (self.sites.load()?, Spool::default());
        let look = async |(position, site)| {
            (position, spool.put(&check::on(site, self.sites.namespace.as_deref(), self.timeout).await))
        };
        let mut results: Vec<_> =
            stream::iter(sites.iter().enumerate()).map(look).buffer_unordered(SITES_AT_ONCE).collect().await;
        results.sort_by_key(|(position, _)| *position);

        let site_width = sites.iter().map(|site| printable(&site.name).width()).max().filter(|_| sites.len() > 1);
        let (mut out, mut separator) = (io::BufWriter::new(io::stdout()), "");
        let (mut errors, mut warnings) = (0, 0);
        if self.output == Output::Json {
            write!(out, "{{\n  \"items\": [")?;
        }
        for (site, (_, stored)) in sites.iter().zip(results) {
            for finding in &spool.get::<Vec<Finding>>(stored?)? {
                errors += usize::from(finding.severity == Severity::Error);
                warnings += usize::from(finding.severity == Severity::Warning);
                match self.output {
                    Output::Text => writeln!(out, "{}", line(site, site_width, finding))?,
                    Output::Json => {
                        let item = printable_json(&serde_json::to_string(&Item { site: &site.name, finding })?);
                        write!(out, "{}\n    {item}", std::mem::replace(&mut separator, ","))?;
                    }
                }
            }
        }
        match self.output {
            Output::Text => writeln!(out, "{}, {}.", counted(errors, "error"), counted(warnings, "warning"))?,
            Output::Json => writeln!(out, "\n  ]\n}}")?,
        }
        out.flush()?;
        Ok(ExitCode::from(u8::from(errors > 0)))
    }
}

/// The site is named only among several.
fn line(site: &Site, site_width: Option<usize>, finding: &Finding) -> String {
    let name = finding.name.as_ref().map_or(String::new(), |name| format!(" {name}"));
    let reason = finding.reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
    let text = format!("{}{name}{reason}: {}", finding.subject, finding.message);
    let cells = [&site.name, &finding.severity.to_string(), &text].map(|cell| printable(cell));
    let first = usize::from(site_width.is_none());
    table::line(&cells[first..], &[site_width.unwrap_or(0), "warning".len(), 0][first..])
}
