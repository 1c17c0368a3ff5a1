//! `status`: a row for each application or route, and site.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    io::{self, Write},
    time::Duration,
};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use unicode_width::UnicodeWidthStr;

use super::{
    Output,
    sites::{Sites, group_name},
    table::line,
};
use crate::{
    api::State,
    fleet::{
        SITES_AT_ONCE, Site, Spool,
        status::{Query, Row},
    },
    text::{counted, printable, printable_json},
};

const COLUMNS: usize = 9;
const STATE: usize = 3;
const ROUTED: usize = 7;
const HEADER: [&str; COLUMNS] = ["SITE", "NAMESPACE", "NAME", "STATE", "CNF", "PODS", "REPLICAS", "ROUTED", "MESSAGE"];

#[derive(clap::Args)]
pub struct Args {
    /// Only the application or route of this name
    #[arg(value_parser = crate::api::object_name)]
    name: Option<String>,

    /// Only those whose labels match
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

fn cells(row: &Row) -> [String; COLUMNS] {
    let or_dash = |text: &Option<String>| text.clone().unwrap_or("-".into());
    let pods = row.steered_pods.zip(row.selected_pods).map(|(steered, selected)| format!("{steered}/{selected}"));
    let pods = row.live_pods.clone().or(pods);
    let replicas = row.replicas_in_sync.zip(row.replicas).map(|(in_sync, all)| format!("{in_sync}/{all}"));
    let [namespace, name, cnf, pods, replicas] = [&row.namespace, &row.name, &row.cnf, &pods, &replicas].map(or_dash);
    let name = if row.is_of_route() { format!("route/{name}") } else { name };
    let unknown = if row.replicas.is_some() && !row.is_of_route() { "Unknown" } else { "-" };
    let routed = row.routed.map_or(unknown, |routed| if routed { "True" } else { "False" }).to_owned();
    [&row.site, &namespace, &name, &row.state, &cnf, &pods, &replicas, &routed, &row.message]
        .map(|cell| printable(cell))
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let sites = self.sites.load()?;
        let (name, selector, group, all_namespaces) = (self.name, self.selector, self.group, self.all_namespaces);
        let query = Query { name, selector, group, all_namespaces, namespace: self.sites.namespace };
        if self.watch {
            return watch(&query, &sites, self.output).await;
        }
        let (spool, unread, widths) = (Spool::default(), Cell::new(0), Cell::new(HEADER.map(str::len)));
        let keep = |mut rows: Vec<Row>| {
            for row in &mut rows {
                unread.set(unread.get() + usize::from(!row.read));
                if self.output == Output::Text {
                    let cells = cells(row);
                    widths.set(std::array::from_fn(|column| widths.get()[column].max(cells[column].width())));
                    row.members.clear();
                }
            }
            spool.put(&rows)
        };
        let read = async |(position, site)| io::Result::Ok((position, query.rows(site, self.timeout, &keep).await?));
        let reads = stream::iter(sites.iter().enumerate()).map(read).buffer_unordered(SITES_AT_ONCE);
        let (read, mut widths) = (reads.try_collect::<BTreeMap<_, _>>().await?, widths.get());
        if read.values().any(|(_, absence)| absence.is_some()) {
            widths[STATE] = widths[STATE].max(State::Unknown.to_string().len());
            widths[ROUTED] = "Unknown".len();
        }
        let pages = read.values().flat_map(|(pages, absence)| pages.iter().map(move |&page| (page, absence)));
        let rows = |(page, absence): (_, &Option<String>)| {
            Ok(spool.get::<Vec<Row>>(page)?.into_iter().map(|row| row.given(absence.as_deref())).collect())
        };
        print(pages.map(rows), self.output, widths)?;
        ensure!(unread.get() == 0, "{} could not be read", counted(unread.get(), "site"));
        Ok(())
    }
}

/// A page at a time, since all the sites' rows need not fit in memory.
fn print(
    pages: impl Iterator<Item = io::Result<Vec<Row>>>,
    output: Output,
    widths: [usize; COLUMNS],
) -> anyhow::Result<()> {
    let (mut out, mut separator) = (io::BufWriter::new(io::stdout()), "");
    match output {
        Output::Text => writeln!(out, "{}", line(&HEADER.map(String::from), &widths))?,
        Output::Json => write!(out, "{{\n  \"items\": [")?,
    }
    for page in pages {
        for row in page? {
            match output {
                Output::Text => writeln!(out, "{}", line(&cells(&row), &widths))?,
                Output::Json => {
                    let item = printable_json(&format!("\n{:#}", serde_json::to_value(row)?)).replace('\n', "\n    ");
                    write!(out, "{}{item}", std::mem::replace(&mut separator, ","))?;
                }
            }
        }
    }
    if output == Output::Json {
        writeln!(out, "\n  ]\n}}")?;
    }
    Ok(out.flush()?)
}

async fn watch(query: &Query, sites: &[Site], output: Output) -> anyhow::Result<()> {
    let site_width = sites.iter().map(|site| site.name.width()).fold(HEADER[0].len(), usize::max);
    let line = |cells: &[String]| line(cells, &[site_width, 12, 20, 15, 10, 7, 8, 7, 0]);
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
