//! `shardwell bench`: each thread writes a batch, reads it back, checks it and removes it, round after round.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, ensure};
use serde::Serialize;
use shardwell::{Blocking, Buffer, Get, Key, Put, PutOptions, Removal, Traffic, format_size};

use crate::{arguments::Bench, show};

const MAX_BUFFER_BYTES: u64 = 32 << 30;

/// The start and end of a round's write, and of its read.
type Round = [(Instant, Instant); 2];

#[derive(Serialize)]
struct Row {
    call: &'static str,
    bytes_per_second: f64,
    objects_per_second: f64,
    median_seconds: f64,
    p99_seconds: f64,
    /// Bytes by path, the warm-up included.
    shm: u64,
    tcp: u64,
    rdma: u64,
}

struct Worker<'a> {
    store: &'a Blocking,
    size: usize,
    options: &'a PutOptions,
    keys: Vec<Key>,
    source: Buffer,
    target: Buffer,
}

pub fn bench(arguments: &Bench) -> anyhow::Result<()> {
    let Bench { size, batch, threads, rounds, .. } = *arguments;
    let bytes = size.saturating_mul(batch.into());
    let limit = format_size(MAX_BUFFER_BYTES);
    ensure!(
        (1..=MAX_BUFFER_BYTES).contains(&bytes.saturating_mul(threads.into())),
        "size times batch times threads must be between 1 byte and {limit}"
    );
    crate::process::block_on(async {
        let nodes = arguments.space.leader.admin()?.status().await?.nodes;
        let unknown = arguments.node.iter().find(|name| nodes.iter().all(|node| node.name != **name));
        unknown.map_or(Ok(()), |name| Err(anyhow::anyhow!("no node is called {name:?}")))
    })?;
    let mut options = PutOptions::default();
    (options.replicas, options.preferred_nodes) =
        (arguments.replicas, Vec::from_iter(arguments.node.clone()));
    let store = Blocking::start(arguments.space.config()?)?;

    let run = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let worker = |thread| {
        let buffer = || store.run(async |client| client.buffer(bytes));
        let keys =
            (0..batch).map(|number| format!("shardwell-bench/{run}/{thread}/{number}").into()).collect();
        anyhow::Ok(Worker {
            store: &store,
            size: size as usize,
            options: &options,
            keys,
            source: buffer()?,
            target: buffer()?,
        })
    };
    let (mut workers, mut measured) = ((0..threads).map(worker).collect::<Result<Vec<_>, _>>()?, Vec::new());
    for round in 0..=rounds {
        let together = &Barrier::new(workers.len());
        let times: Vec<_> = thread::scope(|scope| {
            let numbered = (u64::from(round) << 8..).zip(&mut workers);
            let running: Vec<_> =
                numbered.map(|(seed, worker)| scope.spawn(move || worker.round(seed, together))).collect();
            running
                .into_iter()
                .map(|thread| thread.join().ok().context("a thread failed")?)
                .collect::<Result<_, _>>()
        })?;
        measured.extend((round > 0).then_some(times));
    }

    let traffic = store.run(async |client| Ok(client.traffic()))?;
    let rows = [0, 1].map(|call| summarise(call, &measured, arguments, traffic));
    let cells = rows.iter().map(|row| {
        let millis = |seconds: f64| format!("{:.3}", seconds * 1e3);
        [
            row.call.into(),
            format!("{:.3}", row.bytes_per_second / 1e9),
            format!("{:.0}", row.objects_per_second),
            millis(row.median_seconds),
            millis(row.p99_seconds),
            format_size(row.shm),
            format_size(row.tcp),
            format_size(row.rdma),
        ]
    });
    let table =
        show::table(["CALL", "GB/S", "OBJECTS/S", "MEDIAN MS", "P99 MS", "SHM", "TCP", "RDMA"], cells);
    let fallbacks = traffic.rdma_fallbacks;
    let note = if fallbacks > 0 {
        format!("\n{fallbacks} requests fell back from RDMA to TCP\n")
    } else {
        String::new()
    };
    show::print(
        arguments.json,
        &serde_json::json!({"calls": rows, "rdma_fallbacks": fallbacks}),
        table + &note,
    )
}

impl Worker<'_> {
    /// Every thread passes every barrier, whatever fails.
    fn round(&mut self, seed: u64, together: &Barrier) -> anyhow::Result<Round> {
        for (position, word) in (0u64..).zip(self.source.chunks_mut(8)) {
            let bits = (position + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed + (seed >> 8));
            word.copy_from_slice(&bits.to_le_bytes()[..word.len()]);
        }
        let puts: Vec<_> = self
            .keys
            .iter()
            .zip(self.source.chunks(self.size))
            .map(|(key, bytes)| Put::bytes(key.clone(), bytes))
            .collect();
        let get =
            |(key, bytes): (&Key, _)| Get::bytes(key.clone()).into_pieces(vec![<&mut [u8]>::into(bytes)]);
        let mut gets: Vec<_> = self.keys.iter().zip(self.target.chunks_mut(self.size)).map(get).collect();
        let (written, write) = timed(together, || {
            self.store.run(async |client| {
                client.write(&puts, self.options).await.into_iter().try_for_each(|put| put.map(drop))
            })
        });
        let (read_back, read) = timed(together, || {
            self.store.run(async |client| {
                client.read(&mut gets).await.into_iter().try_for_each(|got| got.map(drop))
            })
        });
        together.wait();
        drop(gets);
        let removed = self.store.run(async |client| client.remove(self.keys.clone(), Removal::Always).await);
        written.and(read_back.map_err(explain)).and(removed)?;
        ensure!(*self.source == *self.target, "a read gave other bytes than were written");
        Ok([write, read])
    }
}

fn explain(error: shardwell::Error) -> shardwell::Error {
    match error {
        shardwell::Error::NotFound(_) => {
            shardwell::Error::NoSpace(format!("{error}: it was evicted; use a smaller batch"))
        }
        other => other,
    }
}

fn timed<T>(together: &Barrier, work: impl FnOnce() -> T) -> (T, (Instant, Instant)) {
    together.wait();
    let start = Instant::now();
    (work(), (start, Instant::now()))
}

fn summarise(call: usize, rounds: &[Vec<Round>], arguments: &Bench, traffic: Traffic) -> Row {
    let span = |threads: &Vec<Round>| {
        let (starts, ends): (Vec<_>, Vec<_>) = threads.iter().map(|round| round[call]).unzip();
        Some(*ends.iter().max()? - *starts.iter().min()?)
    };
    let mut calls: Vec<_> =
        rounds.iter().flatten().map(|round| (round[call].1 - round[call].0).as_secs_f64()).collect();
    calls.sort_by(f64::total_cmp);
    let seconds = rounds.iter().filter_map(span).sum::<Duration>().as_secs_f64();
    let objects_per_second = calls.len() as f64 * f64::from(arguments.batch) / seconds;
    let (name, shm, tcp, rdma) = [
        ("put", traffic.shm_written, traffic.tcp_written, traffic.rdma_written),
        ("get", traffic.shm_read, traffic.tcp_read, traffic.rdma_read),
    ][call];
    Row {
        call: name,
        bytes_per_second: objects_per_second * arguments.size as f64,
        objects_per_second,
        median_seconds: calls[calls.len() / 2],
        p99_seconds: calls[calls.len() * 99 / 100],
        shm,
        tcp,
        rdma,
    }
}
