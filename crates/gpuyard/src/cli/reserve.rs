use std::process::ExitCode;

use anyhow::{Context, bail};
use comfy_table::Color;
use gpuyard_agent::client::Client;
use gpuyard_api::view::ReservationView;
use gpuyard_core::reservation::Beneficiary;
use gpuyard_core::text::{list, packed};

use super::job_options::count;
use super::moment::{self, Moment, Until};
use super::output;
use super::table::{self, cell, optional};

const HELP: &str = "\
Examples:
  gpuyard reserve --user alice --gpus 4 --from 2027-01-20 --until 2027-01-27
  gpuyard reserve --group vision --gpus 2 --until 12h
  gpuyard reserve
  gpuyard reserve --cancel 3

Until it begins, others may use its GPUs if their --time ends first, or if they have --move. A duration counts from now.";

#[derive(clap::Args)]
#[command(after_help = HELP, group = clap::ArgGroup::new("who").args(["user", "group"]).requires_all(["gpus", "until"]))]
pub struct Reserve {
    /// Whom it is for
    #[arg(long)]
    user: Option<String>,
    /// Or the Unix group whose members it is for
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// How many whole GPUs
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true, requires = "who")]
    gpus: Option<u32>,
    /// Only GPUs with this in their name, such as a100
    #[arg(long, value_delimiter = ',', requires = "who")]
    model: Vec<String>,
    /// When it begins [default: now]
    #[arg(long, value_name = "WHEN", value_parser = moment::of_begin, requires = "who")]
    from: Option<Moment>,
    /// When it ends
    #[arg(long, value_name = "WHEN", value_parser = Until::parse, requires = "who")]
    until: Option<Until>,
    /// End this reservation
    #[arg(long, value_name = "ID", conflicts_with_all = ["who", "json"])]
    cancel: Option<u64>,
    /// Print the new one as an object, or the list as an array
    #[arg(long)]
    json: bool,
}

impl Reserve {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        match (self.cancel, self.gpus.zip(self.until)) {
            (Some(id), _) => client.unreserve(id)?,
            (None, Some((gpus, until))) => self.make(&mut client, gpus, until)?,
            (None, None) => print(&all(&mut client)?, self.json)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn beneficiary(&self, client: &Client) -> anyhow::Result<Beneficiary> {
        match (&self.user, &self.group) {
            (Some(name), _) => {
                let uid = gpuyard_agent::user_id(name)
                    .with_context(|| format!("there is no user {name:?} here"))?;
                Ok(Beneficiary::User { uid, name: gpuyard_probe::host::user_name(uid) })
            }
            (None, Some(name)) if client.home.is_service => {
                let gid = gpuyard_agent::group_id(name)
                    .with_context(|| format!("there is no Unix group {name:?} here"))?;
                Ok(Beneficiary::Group { gid, name: name.clone() })
            }
            _ => bail!("only the system service knows groups, and this daemon is your own"),
        }
    }

    fn make(&self, client: &mut Client, gpus: u32, until: Until) -> anyhow::Result<()> {
        let from = self.from.map_or_else(gpuyard_agent::now, Moment::future);
        let id =
            client.reserve(self.beneficiary(client)?, gpus, self.model.clone(), from..until.after(from))?;
        let made = client.reservations()?.into_iter().find(|made| made.id == id);
        if let Some(made) = &made {
            output::notice(&format!(
                "{} reserved for {} from {} until {}",
                match packed(&made.gpus) {
                    gpus if made.gpus.len() == 1 => format!("GPU {gpus} is"),
                    gpus => format!("GPUs {gpus} are"),
                },
                made.beneficiary(),
                moment::local(made.from_ms),
                moment::local(made.until_ms)
            ));
            for job in client.show_all(&made.in_the_way)? {
                let end = job
                    .started_ms
                    .zip(job.request.time_ms)
                    .map(|(start, limit)| moment::local(start + limit - job.earlier_runs_ms));
                output::notice(&format!(
                    "{}'s job {} ({}) is in the way: it can't be moved, and {}; it runs on unless you cancel it",
                    job.user,
                    job.id,
                    job.name,
                    end.map_or("has no time limit".to_owned(), |end| format!("may run until {end}"))
                ));
            }
        }
        if self.json { output::json(&made) } else { output::line(id) }
    }
}

/// A daemon that has only just started must read the GPUs before it can number them.
fn all(client: &mut Client) -> gpuyard_agent::Result<Vec<ReservationView>> {
    let all = client.reservations()?;
    if all.iter().any(|reservation| reservation.gpus.is_empty()) && client.gpus().is_ok() {
        return client.reservations();
    }
    Ok(all)
}

fn print(reservations: &[ReservationView], as_json: bool) -> anyhow::Result<()> {
    if as_json {
        return output::json(&reservations);
    }
    if reservations.is_empty() {
        output::notice("no GPU is reserved");
        return Ok(());
    }
    let row = |reservation: &ReservationView| {
        let in_the_way = (!reservation.in_the_way.is_empty())
            .then(|| format!("job {}", list(&reservation.in_the_way, 12)));
        vec![
            cell(reservation.id),
            cell(reservation.beneficiary()),
            cell(packed(&reservation.gpus)),
            cell(moment::local(reservation.from_ms)),
            cell(moment::local(reservation.until_ms)),
            optional(in_the_way).fg(Color::DarkYellow),
        ]
    };
    table::print(&["ID", "FOR", "GPU", "FROM", "UNTIL", "IN THE WAY"], reservations.iter().map(row))
}

/// For a GPU's line.
pub fn brief(reservation: &ReservationView) -> String {
    let (word, moment) = match reservation.from_ms > gpuyard_agent::now() {
        true => ("from", reservation.from_ms),
        false => ("until", reservation.until_ms),
    };
    format!("reserved for {} {word} {}", reservation.beneficiary(), moment::local(moment))
}
