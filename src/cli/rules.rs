//! `rules`: what each replica of a CNF holds.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use anyhow::ensure;

use super::{Output, sites::OneSite, table};
use crate::{
    cnf::Dialling,
    inspect::rules::{HeldRoute, Holdings, Query, Row},
    text::{counted, joined},
};

#[derive(clap::Args)]
pub struct Args {
    /// The CNF's sdewanPurpose [default: that of the only CNF]
    #[arg(long, value_name = "PURPOSE")]
    cnf: Option<String>,

    /// The CNF's namespace [default: every namespace]
    #[arg(short, long, value_parser = crate::api::object_name)]
    namespace: Option<String>,

    /// Dial the pods' own addresses, in place of a port-forward through the API server
    #[arg(long)]
    direct: bool,

    /// The form of the rows
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Output,

    /// How long the API server, and each replica, may take to answer
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    site: OneSite,

    #[command(flatten)]
    dialling: Dialling,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { cnf: purpose, namespace, direct, timeout, dialling, .. } = self;
        let holdings = Query { purpose, namespace, direct, timeout, dialling }.on(&self.site.connect().await?).await?;
        match self.output {
            Output::Json => super::print_json(&holdings)?,
            Output::Text => print(&holdings)?,
        }
        let faults = holdings.replicas.iter().filter_map(|it| Some(format!("{}: {}", it.name, it.error.as_ref()?)));
        let faults: Vec<_> = faults.collect();
        ensure!(faults.is_empty(), "{} could not be read\n{}", counted(faults.len(), "replica"), joined(&faults, "\n"));
        Ok(())
    }
}

fn or_dash(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

fn print_rules(rows: &[Row]) -> io::Result<()> {
    let header = ["REPLICA", "PRIORITY", "SOURCE", "DESTINATION", "TABLE", "OWNER", "POD", "RECORD"].map(String::from);
    let cells = |row: &Row| {
        let source = format!("{}{}", row.source, if row.conditional { " (negated or marked)" } else { "" });
        let destination = row.destination.clone().unwrap_or("all".into());
        let [table, pod, record] = [&row.table, &row.pod, &row.record].map(or_dash);
        [row.replica.clone(), or_dash(&row.priority), source, destination, table, row.owner.to_string(), pod, record]
    };
    table::print([header].into_iter().chain(rows.iter().map(cells)))
}

fn print(holdings: &Holdings) -> io::Result<()> {
    let say = |line: &str| writeln!(io::stdout(), "\n{}", crate::text::printable(line));
    if holdings.replicas.iter().all(|replica| replica.error.is_some()) {
        return Ok(());
    }
    print_rules(&holdings.items)?;
    if !holdings.missing.is_empty() {
        say("Recorded, but not in the kernel, so these steer nothing:")?;
        print_rules(&holdings.missing)?;
    }
    let mut routes = vec![["REPLICA", "TABLE", "ROUTE TO", "GATEWAY", "DEVICE", "OWNER"].map(String::from)];
    for table in &holdings.routes {
        let row = |[to, gateway, device]: [String; 3], owner| {
            [table.replica.clone(), table.table.clone(), to, gateway, device, owner]
        };
        for HeldRoute { route, owner, .. } in &table.routes {
            let [to, gateway, mut device] = [&route.destination, &route.gateway, &route.device].map(or_dash);
            if route.decode().is_some_and(|route| route.next_hop.is_dead_end()) {
                device.push_str(" (dead end)");
            }
            routes.push(row([to, gateway, device], or_dash(owner)));
        }
        routes.extend(table.routes.is_empty().then(|| row(["(no route)", "-", "-"].map(String::from), "-".into())));
    }
    if routes.len() > 1 {
        writeln!(io::stdout())?;
        table::print(routes)?;
    }
    holdings.notes.iter().try_for_each(|note| say(note))
}
