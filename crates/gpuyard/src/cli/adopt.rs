use std::process::ExitCode;

use gpuyard_core::job::Options;
use gpuyard_core::request::Request;
use gpuyard_core::selector::Selector;
use gpuyard_core::units::{Bytes, Millis};

use super::job_options::{Notify, positive};
use super::{output, table};

const HELP: &str = "\
Examples:
  gpuyard adopt --mem 20G $(pgrep -f train.py -o)

The booking lasts until the process and its descendants have ended; `gpuyard cancel` ends them.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Adopt {
    /// A process of yours; its descendants come with it
    #[arg(value_parser = super::job_options::pid)]
    pid: u32,
    /// Share each of its GPUs, booking this much of its memory, such as 20G [default: whole GPUs]
    #[arg(long, value_name = "SIZE", value_parser = positive::<Bytes>, allow_hyphen_values = true)]
    mem: Option<Bytes>,
    /// Book these GPUs too, which it is yet to use
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    pin: Vec<Selector>,
    /// What to call the job [default: its script or program]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// End it this long from now
    #[arg(long, value_name = "DURATION", value_parser = positive::<Millis>, allow_hyphen_values = true)]
    time: Option<Millis>,
    #[command(flatten)]
    notify: Notify,
}

impl Adopt {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let request = Request { mem: self.mem, pin: self.pin, time: self.time, ..Request::default() };
        let options = Options { name: self.name, notify: self.notify.subscription(), ..Options::default() };
        let mut client = super::client()?;
        let id = client.adopt(self.pid, request, options)?;
        let gpus = table::gpus(&client.show(id)?).unwrap_or_default();
        let share = self.mem.map_or("all".to_owned(), |mem| mem.to_string());
        output::notice(&format!(
            "process {} is now job {id}, with {share} of GPU {gpus}; `gpuyard cancel {id}` would end it",
            self.pid
        ));
        output::line(id)?;
        Ok(ExitCode::SUCCESS)
    }
}
