//! Passes values up the tree, and results down it, on whichever thread completes them.
//!
//! Writes block, and yet cannot deadlock. A thread that reads from a parent writes only to children, so every
//! chain of blocked writes ends at a leaf.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use super::link::{Head, Link};
use super::log::Mark;
use super::message::ToHub;
use super::plane::Plane;
use super::tree::{CallId, Complete, Own, Part};
use crate::{Fault, gate};

impl Plane {
    /// Serves a child until it hangs up.
    pub(super) fn serve_child(&self, stream: TcpStream) {
        let Ok(link) = Link::new(stream, &self.traffic).map(Arc::new) else { return };
        let mut frames = link.frames();
        if let Some((Head::Hello(child), _)) = frames.next() {
            self.change(|state| state.links.insert(child, link.clone()));
            self.relay(child, frames);
        }
    }

    pub(super) fn connect_to_parent(
        self: &Arc<Self>,
        parent: usize,
        host: &str,
        port: u16,
    ) -> io::Result<()> {
        let link = Arc::new(Link::new(gate::enter(host, port, &self.secret)?, &self.traffic)?);
        link.send(&Head::Hello(self.job.rank), &[]);
        self.state().links.insert(parent, link.clone());
        let plane = self.clone();
        std::thread::Builder::new()
            .spawn(move || crate::threads::or_exit(|| plane.relay(parent, link.frames())))
            .map(drop)
    }

    pub(super) fn contribute(&self, call: CallId, own: Own) {
        let mut state = self.state();
        state.unanswered.insert(call, own.place.children.clone());
        let complete = state.merges.add_own(call, own);
        drop(state);
        complete.into_iter().for_each(|complete| self.pass_up(call, complete));
    }

    fn relay(&self, peer: usize, frames: impl Iterator<Item = (Head, Vec<u8>)>) {
        for (head, value) in frames {
            match head {
                Head::Up(call, hash) => {
                    let part = Part { rank: peer, mark: Mark { calls: call.1, hash }, value };
                    let complete = self.state().merges.add_child(call, part);
                    complete.into_iter().for_each(|complete| self.pass_up(call, complete));
                }
                Head::Down(call) => self.pass_down(call, value, false),
                Head::Across(call) => drop(self.change(|state| state.results.insert(call, value))),
                Head::Hello(_) => {}
            }
        }
        self.change(|state| state.links.remove(&peer));
    }

    fn pass_up(&self, call: CallId, Complete { own, children }: Complete) {
        let Own { part: Part { rank, mark, value }, merger, place } = own;
        if let Some(odd) = children.iter().find(|child| child.mark != mark) {
            let report =
                format!("ranks {rank} and {} made different collective calls by #{}", odd.rank, call.1);
            return self.report_mismatch(call.0, report);
        }
        let merged = if children.is_empty() {
            Ok(value)
        } else {
            (merger.merge)([value].into_iter().chain(children.into_iter().map(|part| part.value)).collect())
        };
        match (merged, place.parent) {
            (Ok(value), Some(parent)) => self.send(parent, &Head::Up(call, mark.hash), &value),
            (Ok(value), None) => self.pass_down(call, value, merger.only_for_first),
            (Err(reason), _) => self.say(&ToHub::Failed(Fault::Aborted { rank, reason })),
        }
    }

    /// The children come first, because this rank may exit as soon as it has the result.
    fn pass_down(&self, call: CallId, result: Vec<u8>, is_kept_here: bool) {
        let children = self.state().unanswered.get(&call).cloned().unwrap_or_default();
        for child in children {
            self.send(child, &Head::Down(call), if is_kept_here { &[] } else { &result });
        }
        self.change(|state| {
            state.unanswered.remove(&call);
            state.results.insert(call, result);
        });
    }

    pub(super) fn send(&self, peer: usize, head: &Head, value: &[u8]) {
        let link = self.state().links.get(&peer).cloned();
        link.iter().for_each(|link| link.send(head, value));
    }
}
