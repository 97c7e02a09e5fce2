//! Prints a generated workload as a trace for the benchmarks: `workload NAME [SCALE] [SEED]`.

#[path = "../tests/catalog/hit_ratio/workloads.rs"]
mod workloads;

use std::{error::Error, io::Write};

use workloads::{WORKLOADS, generate};

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |position, default: &str| std::env::args().nth(position).unwrap_or(default.into());
    let Some((_, workload)) = WORKLOADS.into_iter().find(|(name, _)| *name == argument(1, "")) else {
        return Err(format!("name one of {}", WORKLOADS.map(|(name, _)| name).join(", ")).into());
    };
    for request in generate(workload, argument(2, "1").parse()?, argument(3, "0").parse()?) {
        writeln!(std::io::stdout(), r#"{{"hash_ids": {request:?}}}"#)?;
    }
    Ok(())
}
