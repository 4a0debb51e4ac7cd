//! Shows a download's progress.

use std::sync::Once;

use anyhow::Result;
use burn_ddp_launch::internal::say;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// Without a terminal, only files of more than this many bytes are reported.
const LARGE: u64 = 1 << 24;

pub(super) struct Bar {
    bar: ProgressBar,
    line: Once,
}

impl Bar {
    pub(super) fn new(file: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), line: Once::new() })
    }

    /// A file whose bytes the cache has is complete at once, and is not said to be fetched.
    fn advance(&self, done: u64) {
        let Self { bar, line } = self;
        let total = bar.length().unwrap_or(0);
        if bar.is_hidden() && total > LARGE && done < total {
            line.call_once(|| say::info(format!("fetching {}, {}", bar.message(), HumanBytes(total))));
        }
        bar.set_position(done);
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.bar.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.advance(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.advance(*bytes_completed),
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}
