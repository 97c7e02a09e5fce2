//! Engines save and restore KV, at two tensor-parallel sizes. Every restored element is checked, and so is each call's deadline.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use shardwell::{
    Client, DType, Error, KvCache, KvOptions, Layout, Prompt, PutOptions, TensorSource, TensorTarget,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    history::Record,
    workload::{DEADLINE_SLACK, Mode, pausable},
};

const LAYERS: usize = 2;
const HEADS: usize = 2;
const BLOCK_SLOTS: usize = 2;
const CHUNK_TOKENS: usize = 4;
const CHUNKS: usize = 3;
const BLOCKS: usize = CHUNKS * CHUNK_TOKENS / BLOCK_SLOTS;

pub struct Engine {
    pub client: Client,
    pub record: Arc<Record>,
    pub mode: watch::Receiver<Mode>,
    pub random: Rng,
    pub timeout: Duration,
}

/// One rank's view of one prompt.
struct Request {
    rank: usize,
    ranks: usize,
    tokens: Vec<u32>,
    table: Vec<i64>,
}

impl Request {
    fn random(random: &mut Rng) -> Self {
        let ranks = random.usize(1..=HEADS);
        let mut table: Vec<_> = (0..BLOCKS as i64).collect();
        random.shuffle(&mut table);
        // Few kinds of chunk, so that prompts share prefixes, and have equal chunks after different ones.
        let tokens = (0..CHUNKS).flat_map(|_| [random.u32(..2); CHUNK_TOKENS]).collect();
        Self { rank: random.usize(..ranks), ranks, tokens, table }
    }

    fn shape(&self) -> [u64; 5] {
        [2, BLOCKS, BLOCK_SLOTS, HEADS / self.ranks, 1].map(|extent| extent as u64)
    }

    fn cache(&self) -> Result<KvCache, Error> {
        let mut options = KvOptions::default();
        (options.chunk_tokens, options.rank, options.ranks) =
            (CHUNK_TOKENS as u64, self.rank as u64, self.ranks as u64);
        KvCache::new("model", &vec![vec![Layout::contiguous(DType::U64, &self.shape())?]; LAYERS], &options)
    }

    /// The layers' tensors, with the KV of the first `tokens` tokens. An element depends on all the tokens up to its own.
    fn computed(&self, tokens: usize) -> Vec<Vec<u64>> {
        let heads = HEADS / self.ranks;
        let mut layers = vec![vec![0; 2 * BLOCKS * BLOCK_SLOTS * heads]; LAYERS];
        for (layer, elements) in layers.iter_mut().enumerate() {
            for (plane, token, head) in
                (0..2 * tokens * heads).map(|at| (at / heads / tokens, at / heads % tokens, at % heads))
            {
                let slot = self.table[token / BLOCK_SLOTS] as usize * BLOCK_SLOTS + token % BLOCK_SLOTS;
                let mut hasher = DefaultHasher::new();
                (&self.tokens[..=token], layer, plane, self.rank * heads + head).hash(&mut hasher);
                elements[(plane * BLOCKS * BLOCK_SLOTS + slot) * heads + head] = hasher.finish();
            }
        }
        layers
    }
}

impl Engine {
    pub async fn run(mut self) {
        while *self.mode.borrow() != Mode::Rest {
            let request = Request::random(&mut self.random);
            let action = self.random.u8(if *self.mode.borrow() == Mode::Read { 2..5 } else { 0..5 });
            let (began, mut calls) = (Instant::now(), 1);
            let judged = async {
                let result = match action {
                    0 | 1 => self.save(&request).await,
                    2 | 3 => self.restore(&request, false).await,
                    _ => {
                        calls = LAYERS as u32 + 2;
                        self.restore(&request, true).await
                    }
                };
                match result {
                    Ok(())
                    | Err(
                        Error::Unavailable(_)
                        | Error::OutcomeUnknown(_)
                        | Error::NoSpace(_)
                        | Error::OverQuota(_)
                        | Error::LeaseExpired(_),
                    ) => {}
                    Err(error) => self
                        .record
                        .violation(format!("a KV call failed with an error that no fault explains: {error}")),
                }
            };
            let was_paused = pausable(self.mode.clone(), request.table[0] as u32 + 1, judged).await;
            if !was_paused && began.elapsed() > calls * (self.timeout + DEADLINE_SLACK) {
                self.record.violation(format!("a KV call took {:?}, beyond its deadline", began.elapsed()));
            }
            sleep(Duration::from_millis(self.random.u64(..300))).await;
        }
    }

    async fn save(&self, request: &Request) -> Result<(), Error> {
        let layers = request.computed(request.tokens.len());
        let tensors = layers
            .iter()
            .map(|layer| TensorSource::from_slice(layer, &request.shape()))
            .collect::<Result<Vec<_>, _>>()?;
        let (cache, prompt) = (request.cache()?, Prompt::new(&request.tokens));
        self.client
            .save_kv(&cache, &tensors, prompt, &[&request.table], &PutOptions::default())
            .await
            .map(drop)
    }

    async fn restore(&self, request: &Request, by_layer: bool) -> Result<(), Error> {
        let mut layers = request.computed(0);
        let tensors = layers
            .iter_mut()
            .map(|layer| TensorTarget::from_slice(layer, &request.shape()))
            .collect::<Result<Vec<_>, _>>()?;
        let (cache, prompt, tables) = (request.cache()?, Prompt::new(&request.tokens), [&request.table[..]]);
        let tokens = if by_layer {
            let prefix = self.client.open_kv(&cache, prompt).await?;
            for layer in 0..LAYERS {
                self.client.load_kv(&cache, &tensors, &prefix, &tables, layer..layer + 1).await?;
            }
            self.client.release_kv(&prefix).await.map(|()| prefix.tokens())?
        } else {
            self.client.restore_kv(&cache, &tensors, prompt, &tables).await?
        };
        // A first try that failed may have filled blocks beyond the prefix that was restored in the end.
        let expected = request.computed(tokens);
        if layers
            .iter()
            .flatten()
            .zip(expected.iter().flatten())
            .any(|(got, wanted)| *wanted != 0 && got != wanted)
        {
            self.record.violation(format!("{tokens} tokens were restored with KV that is not theirs"));
        }
        self.record.count("tokens restored", tokens);
        Ok(())
    }
}
