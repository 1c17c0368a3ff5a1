//! `status`: a row for each application and site.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::{self, Write},
    time::Duration,
};

use anyhow::ensure;
use comfy_table::{Table, presets};
use futures::{StreamExt, future::try_join_all, stream};

use super::{
    Output,
    sites::{Sites, group_name},
};
use crate::{
    fleet::{
        SITES_AT_ONCE, Site,
        status::{Query, Row},
    },
    text::{counted, joined, printable, printable_json},
};

const HEADER: [&str; 8] = ["SITE", "NAMESPACE", "NAME", "STATE", "CNF", "PODS", "REPLICAS", "MESSAGE"];

#[derive(clap::Args)]
pub struct Args {
    /// Only the application of this name
    #[arg(value_parser = crate::api::object_name)]
    name: Option<String>,

    /// Only applications whose labels match
    #[arg(short = 'l', long)]
    selector: Option<String>,

    /// Only what `apply --group` labelled, in every namespace unless -n is given
    #[arg(long, value_name = "NAME", value_parser = group_name)]
    group: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Keep running, and print each change as it comes
    #[arg(short, long)]
    watch: bool,

    /// The form of the rows
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Output,

    /// How long a site may take to answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    sites: Sites,
}

fn cells(row: &Row) -> [String; 8] {
    let or_dash = |text: &Option<String>| text.clone().unwrap_or("-".into());
    let pods = row.steered_pods.zip(row.selected_pods).map(|(steered, selected)| format!("{steered}/{selected}"));
    let replicas = row.replicas_in_sync.zip(row.replicas).map(|(in_sync, all)| format!("{in_sync}/{all}"));
    let [namespace, name, cnf, pods, replicas] = [&row.namespace, &row.name, &row.cnf, &pods, &replicas].map(or_dash);
    [&row.site, &namespace, &name, &row.state, &cnf, &pods, &replicas, &row.message].map(|cell| printable(cell))
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let sites = self.sites.load()?;
        let (name, selector, group, all_namespaces) = (self.name, self.selector, self.group, self.all_namespaces);
        let query = Query { name, selector, group, all_namespaces, namespace: self.sites.namespace };
        if self.watch {
            return watch(&query, &sites, self.output).await;
        }
        let reads = stream::iter(&sites).map(|site| query.rows(site, self.timeout));
        let mut rows = reads.buffer_unordered(SITES_AT_ONCE).concat().await;
        rows.sort_by_cached_key(|row| sites.iter().position(|site| site.name == row.site));
        match self.output {
            Output::Json => super::print_json(&serde_json::json!({"items": rows}))?,
            Output::Text => {
                let mut table = Table::new();
                table.load_preset(presets::NOTHING).set_header(HEADER).add_rows(rows.iter().map(cells));
                table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
                writeln!(io::stdout(), "{}", table.trim_fmt())?;
            }
        }
        let unread = rows.iter().filter(|row| !row.read).count();
        ensure!(unread == 0, "{} could not be read", counted(unread, "site"));
        Ok(())
    }
}

async fn watch(query: &Query, sites: &[Site], output: Output) -> anyhow::Result<()> {
    let site_width = sites.iter().map(|site| site.name.chars().count()).fold(HEADER[0].len(), usize::max);
    let line = |cells: &[String]| {
        let padded =
            cells.iter().zip([site_width, 12, 20, 15, 10, 7, 8, 0]).map(|(cell, width)| format!("{cell:width$}"));
        joined(padded, "  ").trim_end().to_owned()
    };
    if output == Output::Text {
        writeln!(io::stdout(), "{}", line(&HEADER.map(String::from)))?;
    }
    // A row can change in what the text leaves out.
    let last_lines = RefCell::new(HashMap::new());
    let show = |row: &Row| {
        let line = match output {
            Output::Json => printable_json(&serde_json::to_string(row)?),
            Output::Text => line(&cells(row)),
        };
        if last_lines.borrow_mut().insert(row.site.clone(), line.clone()).as_ref() != Some(&line) {
            writeln!(io::stdout(), "{line}")?;
        }
        Ok(())
    };
    try_join_all(sites.iter().map(|site| query.watch(site, &show))).await.map(drop)
}
