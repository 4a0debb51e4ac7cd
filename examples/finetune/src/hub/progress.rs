//! Shows a download's progress.

use anyhow::Result;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// Without a terminal, only files of more than this many bytes are reported.
const LARGE: u64 = 1 << 24;

pub(super) struct Bar(ProgressBar);

impl Bar {
    pub(super) fn new(file: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        Ok(Self(bar.with_finish(ProgressFinish::AndClear)))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (Self(bar), ProgressEvent::Download(event)) = (self, event) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                if bar.is_hidden() && *total_bytes > LARGE {
                    eprintln!("fetching {}, {}", bar.message(), HumanBytes(*total_bytes));
                }
                bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}
