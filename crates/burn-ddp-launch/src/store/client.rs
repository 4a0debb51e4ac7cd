//! A connection to our store or to torchrun's.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::wire::{self, MAX_VALUE, READY, Request};
use crate::gate;
use crate::job::{Job, Meeting, StoreHost};

const REPLY_LIMIT: Duration = Duration::from_secs(5);

pub(crate) struct StoreClient(TcpStream);

impl StoreClient {
    pub(crate) fn of_job(job: &Job) -> io::Result<Self> {
        match job.store {
            StoreHost::Torchrun => {
                Self::over(gate::connect(&job.meeting.host, job.meeting.port)?, REPLY_LIMIT)
            }
            _ => Self::ours(&job.meeting),
        }
    }

    pub(crate) fn ours(meeting: &Meeting) -> io::Result<Self> {
        Self::over(gate::enter(&meeting.host, meeting.port, &meeting.secret)?, REPLY_LIMIT)
    }

    pub(crate) fn over(mut stream: TcpStream, reply_limit: Duration) -> io::Result<Self> {
        stream.set_read_timeout(Some(reply_limit))?;
        stream.write_all(&Request::Validate.encode())?;
        Ok(Self(stream))
    }

    /// Returns once the store holds the value.
    pub(crate) fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.write_all(&Request::Set(key.into(), value.into()).encode())?;
        self.has(key).map(drop)
    }

    pub(crate) fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        if !self.has(key)? {
            return Ok(None);
        }
        self.0.write_all(&Request::Get(key.into()).encode())?;
        wire::read_string(&mut self.0, MAX_VALUE).map(Some)
    }

    /// Sends a launcher's report, and returns machine 0's answer.
    pub(crate) fn report(&mut self, report: &[u8]) -> io::Result<Vec<u8>> {
        self.0.write_all(&Request::Report(report.into()).encode())?;
        wire::read_string(&mut self.0, MAX_VALUE)
    }

    pub(crate) fn has(&mut self, key: &str) -> io::Result<bool> {
        self.0.write_all(&Request::Check(key.into()).encode())?;
        Ok(wire::array(&mut self.0)? == [READY])
    }
}
