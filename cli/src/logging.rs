use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::arguments::LogFormat;

/// A bare level is for Shardwell's own events. The libraries' errors reach us as values, and are logged once,
/// where they are handled.
pub fn parse_filter(text: &str) -> Result<String, String> {
    let text = text.trim().to_ascii_lowercase();
    let is_level = text.parse::<LevelFilter>().is_ok();
    match (is_level, text.contains('=') && EnvFilter::try_new(&text).is_ok()) {
        (true, _) => Ok(format!("shardwell={text}")),
        (_, true) => Ok(text),
        _ => {
            Err("give off, error, warn, info, debug or trace, or a filter like shardwell=info,openraft=warn"
                .into())
        }
    }
}

/// Only the first call in a process counts.
pub fn start(filter: &str, format: LogFormat) {
    let builder = tracing_subscriber::fmt().with_writer(stderr).with_env_filter(EnvFilter::new(filter));
    // Reporting that the log cannot be written would panic, since that goes to the same place.
    let builder = builder.log_internal_errors(false);
    match format {
        LogFormat::Text => builder.with_ansi(stderr().is_terminal()).try_init().ok(),
        LogFormat::Json => builder.json().flatten_event(true).try_init().ok(),
    };
}

/// For a process that is somebody else's program: warnings, unless the environment asks for more.
pub fn start_library_logging() {
    let variable = |name| std::env::var(name).ok().filter(|text| !text.trim().is_empty());
    let filter = parse_filter(&variable("SHARDWELL_LOG").unwrap_or_else(|| "warn".into()));
    let is_json =
        variable("SHARDWELL_LOG_FORMAT").is_some_and(|text| text.trim().eq_ignore_ascii_case("json"));
    start(
        filter.as_deref().unwrap_or("shardwell=warn"),
        if is_json { LogFormat::Json } else { LogFormat::Text },
    );
    if let Err(advice) = filter {
        tracing::warn!("SHARDWELL_LOG is not understood: {advice}");
    }
}
