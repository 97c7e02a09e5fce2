//! Generated LLM workloads. A request is a chain of blocks, each named for all that comes before it.

use fastrand::Rng;

pub type Requests = Vec<Vec<u64>>;
pub type Workload = fn(&mut Generator);

pub const WORKLOADS: [(&str, Workload); 8] = [
    ("chat", chat),
    ("popular-documents", popular_documents),
    ("passing-documents", passing_documents),
    ("question-sets", question_sets),
    ("dwindling-sessions", dwindling_sessions),
    ("agents", agents),
    ("mixed", mixed),
    ("changing-topics", changing_topics),
];

/// Requests in the order of their arrival. At `scale` 1 they have 100,000 to 200,000 blocks. The number of requests and
/// the distances between uses both grow with it.
pub fn generate(workload: Workload, scale: f64, seed: u64) -> Requests {
    let mut generator = Generator { rng: Rng::with_seed(seed), scale, blocks: 0, arrivals: Vec::new() };
    workload(&mut generator);
    generator.arrivals.retain(|(time, _)| (0.0..1.0).contains(time));
    generator.arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
    generator.arrivals.into_iter().map(|(_, request)| request).collect()
}

/// Draws ranks from 0, the most popular.
pub fn zipf(exponent: f64, ranks: u64, seed: u64) -> impl FnMut() -> u64 {
    let (mut rng, mut total) = (Rng::with_seed(seed), 0.0);
    let mut add = |rank: u64| {
        total += (rank as f64).powf(-exponent);
        total
    };
    let sums: Vec<f64> = (1..=ranks).map(&mut add).collect();
    move || {
        let point = rng.f64() * total;
        sums.partition_point(|sum| *sum < point) as u64
    }
}

/// A workload lasts from time 0 to 1. Sessions also begin earlier, so that some are under way at its start.
pub struct Generator {
    rng: Rng,
    scale: f64,
    blocks: u64,
    arrivals: Vec<(f64, Vec<u64>)>,
}

impl Generator {
    fn times(&self, count: u64) -> u64 {
        (count as f64 * self.scale) as u64
    }

    fn start(&mut self) -> f64 {
        self.rng.f64() * 1.25 - 0.25
    }

    fn exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.rng.f64()).ln()
    }

    fn log_normal(&mut self, median: f64, sigma: f64) -> f64 {
        let normal = self.exponential(2.0).sqrt() * (std::f64::consts::TAU * self.rng.f64()).cos();
        median * (sigma * normal).exp()
    }

    /// New blocks, about `median` of them.
    fn text(&mut self, median: f64, sigma: f64) -> Vec<u64> {
        let first = self.blocks;
        self.blocks += self.log_normal(median, sigma).clamp(1.0, 8.0 * median).round() as u64;
        (first..self.blocks).collect()
    }

    /// A request ends in a block that is not full, and so never comes again.
    fn send(&mut self, time: f64, prefix: &[u64]) {
        let last = self.text(1.0, 0.0);
        self.arrivals.push((time, [prefix, &last].concat()));
    }
}

/// People under a few system prompts, who think between turns. Some are more talkative than others.
fn chat(it: &mut Generator) {
    let prompts: Vec<_> = (0..8).map(|_| it.text(2.0, 0.5)).collect();
    let mut prompt = zipf(1.0, 8, it.rng.u64(..));
    for _ in 0..it.times(5000) {
        let (mut time, goes_on) = (it.start(), 0.9 * it.rng.f64());
        let mut context = [prompts[prompt() as usize].clone(), it.text(4.0, 1.0)].concat();
        it.send(time, &context);
        while it.rng.f64() < goes_on {
            time += it.log_normal(0.02, 1.0);
            context.extend(it.text(1.5, 0.7));
            it.send(time, &context);
        }
    }
}

/// Independent questions about a fixed library, in which popularity follows Zipf's law.
fn popular_documents(it: &mut Generator) {
    let documents: Vec<_> = (0..it.times(2000)).map(|_| it.text(20.0, 0.7)).collect();
    let mut pick = zipf(0.8, documents.len() as u64, it.rng.u64(..));
    for _ in 0..it.times(6000) {
        let time = it.rng.f64();
        it.send(time, &documents[pick() as usize]);
    }
}

/// Documents appear, and draw questions at random times for a while. Half are asked about only once.
fn passing_documents(it: &mut Generator) {
    for _ in 0..it.times(1800) {
        let (mut time, document) = (it.start(), it.text(20.0, 0.7));
        let questions = if it.rng.bool() { 1 } else { it.rng.u32(2..12) };
        for _ in 0..questions {
            it.send(time, &document);
            time += it.exponential(0.05);
        }
    }
}

/// Data sets that are shuffled together: long documents with a set of questions each, and short prompts.
fn question_sets(it: &mut Generator) {
    for _ in 0..it.times(600) {
        let document = it.text(35.0, 0.6);
        for _ in 0..it.log_normal(3.0, 1.0).clamp(1.0, 40.0) as u32 {
            let time = it.rng.f64();
            it.send(time, &document);
        }
    }
    for _ in 0..it.times(2000) {
        let (time, prompt) = (it.rng.f64(), it.text(2.0, 0.8));
        it.send(time, &prompt);
    }
}

/// All sessions are open at first, and each request continues any that has questions left. So the distances between
/// uses shrink as the short sessions end, and what was learned goes out of date.
fn dwindling_sessions(it: &mut Generator) {
    let mut open = Vec::new();
    for _ in 0..it.times(600) {
        open.push((it.text(30.0, 0.7), it.log_normal(4.0, 0.9).clamp(1.0, 40.0) as u32));
        open.push((it.text(2.0, 0.8), it.rng.u32(1..5)));
    }
    while !open.is_empty() {
        let session = it.rng.usize(..open.len());
        it.send(0.0, &open[session].0);
        open[session].1 -= 1;
        if open[session].1 == 0 {
            open.swap_remove(session);
        }
    }
}

/// Agents call tools in quick loops, at times wait for a person, and summarise a context that has grown too long.
fn agents(it: &mut Generator) {
    let tools: Vec<_> = (0..4).map(|_| it.text(5.0, 0.3)).collect();
    for _ in 0..it.times(650) {
        let (mut time, tools) = (it.start(), &tools[it.rng.usize(..4)]);
        let mut context = [tools.clone(), it.text(4.0, 0.8)].concat();
        for _ in 0..it.log_normal(8.0, 0.8) as u32 {
            it.send(time, &context);
            let median = if it.rng.f64() < 0.1 { 0.08 } else { 0.008 };
            time += it.log_normal(median, 0.6);
            if context.len() > 60 {
                context.truncate(tools.len());
            }
            context.extend(it.text(2.0, 0.8));
        }
    }
}

fn mixed(it: &mut Generator) {
    it.scale /= 4.0;
    [chat, popular_documents, question_sets, agents].iter().for_each(|workload| workload(it));
}

/// Questions go evenly to one set of documents, and then all at once to another. A bonus for reuse only hurts here.
fn changing_topics(it: &mut Generator) {
    const TOPICS: u64 = 6;
    for topic in 0..TOPICS {
        let documents: Vec<_> = (0..it.times(120)).map(|_| it.text(20.0, 0.7)).collect();
        for _ in 0..it.times(800) {
            let (time, document) =
                ((topic as f64 + it.rng.f64()) / TOPICS as f64, it.rng.usize(..documents.len()));
            it.send(time, &documents[document]);
        }
    }
}
