//! A contender's ranks. They live through a suite and sleep between requests, so that contenders
//! can take turns without warming up again.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn_ddp_launch::internal::allow_open_files;
use burn_ddp_testkit::Network;

use crate::request::{ANSWER, Request};

/// Long enough for a GPU to compile and tune a model's kernels.
const DEADLINE: Duration = Duration::from_secs(1200);

pub struct Job(Vec<(Child, Receiver<f64>)>);

impl Job {
    /// Starts `command` once per rank, with torchrun's variables.
    pub fn start(mut command: Command, world_size: usize) -> Result<Self> {
        allow_open_files(2 * world_size, world_size)?;
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo")]);
        Self::of_ranks(world_size, |rank, port| {
            let place = [
                ("RANK", rank),
                ("LOCAL_RANK", rank),
                ("WORLD_SIZE", world_size),
                ("LOCAL_WORLD_SIZE", world_size),
            ];
            spawn(command.envs(place.map(|(name, value)| (name, value.to_string()))), port)
        })
    }

    /// Starts `command` once per rank, on the node of the `network` that `nodes` gives.
    pub fn start_on(command: &Command, network: &Network, nodes: &[usize]) -> Result<Self> {
        Self::of_ranks(nodes.len(), |rank, port| {
            let mut placed = network.rank(nodes, rank);
            placed.arg(command.get_program()).args(command.get_args()).env("GLOO_SOCKET_IFNAME", "cable");
            spawn(placed.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))), port)
        })
    }

    fn of_ranks(world_size: usize, mut start: impl FnMut(usize, u16) -> Result<Child>) -> Result<Self> {
        let port = free_port()?;
        let mut job = Self(Vec::new());
        for rank in 0..world_size {
            let mut child = start(rank, port)?;
            let lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
            let (sender, answers) = channel();
            std::thread::spawn(move || {
                lines
                    .map_while(Result::ok)
                    .filter_map(|line| parse(&line))
                    .try_for_each(|answer| sender.send(answer))
            });
            job.0.push((child, answers));
        }
        Ok(job)
    }

    /// Each rank's answer.
    pub fn ask(&mut self, request: Request) -> Result<Vec<f64>> {
        self.tell(request)?;
        self.listen(request)
    }

    /// Kills a rank while the others wait for it, and gives the seconds until the last has named it.
    pub fn seconds_to_name(mut self, victim: usize) -> Result<f64> {
        let (mut child, _) = self.0.remove(victim);
        let told = self.tell(Request::Culprit);
        std::thread::sleep(Duration::from_secs(2));
        let start = Instant::now();
        child.kill()?;
        let named = told.and_then(|()| self.listen(Request::Culprit));
        let seconds = start.elapsed().as_secs_f64();
        child.wait()?;
        ensure!(
            named?.iter().all(|rank| *rank == victim as f64),
            "some ranks named another than rank {victim}"
        );
        Ok(seconds)
    }

    fn tell(&mut self, request: Request) -> Result<()> {
        let line = serde_json::to_string(&request)? + "\n";
        for (child, _) in &mut self.0 {
            let pipe = child.stdin.as_mut().context("no pipe")?;
            pipe.write_all(line.as_bytes()).context("a rank has ended")?;
        }
        Ok(())
    }

    fn listen(&self, request: Request) -> Result<Vec<f64>> {
        let answers = self.0.iter().map(|(_, answers)| answers.recv_timeout(DEADLINE));
        answers.collect::<Result<_, _>>().with_context(|| format!("a rank did not answer {request:?}"))
    }

    pub fn mean(&mut self, request: Request) -> Result<f64> {
        Ok(self.ask(request)?.iter().sum::<f64>() / self.0.len() as f64)
    }

    pub fn max(&mut self, request: Request) -> Result<f64> {
        Ok(self.ask(request)?.into_iter().fold(0.0, f64::max))
    }
}

fn spawn(command: &mut Command, port: u16) -> Result<Child> {
    Ok(command.env("MASTER_PORT", port.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
}

/// A port that no other job of this benchmark gets. PyTorch binds it only after seconds, so it is below the ports that
/// Linux hands out meanwhile to whoever asks for any.
fn free_port() -> Result<u16> {
    const PORTS: Range<u32> = 15_000..29_000;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = |_| PORTS.start + (97 * std::process::id() + TAKEN.fetch_add(1, Relaxed)) % PORTS.len() as u32;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    PORTS.map(next).map(|port| port as u16).find(is_free).context("no port is free")
}

pub fn parse(line: &str) -> Option<f64> {
    line.strip_prefix(ANSWER)?.trim().parse().ok()
}

impl Drop for Job {
    /// Ranks end when their input does, which lets them write their traces.
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(child, _)| drop(child.stdin.take()));
        for (child, answers) in &mut self.0 {
            let _ = answers.recv_timeout(Duration::from_secs(20));
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
