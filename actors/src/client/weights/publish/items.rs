//! What a rank gives to publish, and how it is converted and copied on its way.

use shardwell_tensor::{DType, Region, TensorMeta, fp8};
use shardwell_transport::{Alias, Float, Plan, ReadOnly, Source, Target, Task};

use crate::{
    Put, Result, Shard, TensorSource,
    client::{
        Call,
        weights::{encoding::Encoding, padded, view::View},
        write::Form,
    },
    error::invalid,
};

/// Says which elements of which tensor a shard has.
#[derive(Debug, Clone)]
pub(super) struct Label {
    pub name: String,
    pub meta: TensorMeta,
    /// Present if other ranks may give the same elements. It says whether this rank should be the one to write them.
    pub has_turn: Option<bool>,
}

#[derive(Debug, Clone)]
pub(super) struct Item<'a> {
    /// Of what is stored. For blocks of FP8, of their values.
    pub label: Label,
    pub body: Body<'a>,
}

#[derive(Debug, Clone)]
pub(super) enum Body<'a> {
    Elements(View<'a, ReadOnly>, Form),
    InPlace(Encoding),
}

/// A shard as it is to be stored, at an offset in some memory.
#[derive(Debug)]
pub(super) struct Packed(Label, u64);

/// Checks the puts. Those that pass through a scratch become several items each: all, or else the converted ones.
pub(super) fn items<'a>(puts: &'a [Put<'a>], all_pass: bool) -> Result<Vec<Item<'a>>> {
    let mut items = Vec::with_capacity(puts.len());
    for put in puts {
        let (label, view, form) = describe(put)?;
        if form == Form::Plain && !all_pass {
            items.push(Item { label, body: Body::Elements(view, form) });
            continue;
        }
        for part in view.parts(view.layout.dtype().size().max(label.meta.dtype.size()))? {
            let mut label = label.clone();
            label.meta.region = part.region.clone();
            items.push(Item { label, body: Body::Elements(part, form) });
        }
    }
    Ok(items)
}

pub(super) fn describe<'a>(put: &'a Put<'a>) -> Result<(Label, View<'a, ReadOnly>, Form)> {
    let refuse = |cause: &dyn std::fmt::Display| invalid!("tensor {:?}: {cause}", put.key);
    let described = put.describe().map_err(|error| refuse(&error))?;
    let (Some((mut meta, tensor)), Ok(name)) = (described, str::from_utf8(put.key.as_bytes())) else {
        return Err(invalid!("{:?} must be a tensor, with a name in UTF-8", put.key));
    };
    // Only the boxes matter, whatever axes they were described by.
    meta.axes.clear();
    let (given, is_float) = (meta.dtype, |dtype| Float::of(dtype).is_some());
    let form = match put.form {
        Form::Converted(dtype) if dtype == given => Form::Plain,
        Form::Converted(dtype) if !is_float(given) || !is_float(dtype) => {
            return Err(refuse(&format_args!("{given} cannot be converted to {dtype}")));
        }
        Form::BlockFp8 if !is_float(given) => {
            return Err(refuse(&format_args!("{given} cannot be quantised")));
        }
        form => form,
    };
    match form {
        Form::Plain => {}
        Form::Converted(dtype) => meta.dtype = dtype,
        Form::BlockFp8 => {
            fp8::scales_of(&meta.region).map_err(|error| refuse(&error))?;
            fp8::check_whole_blocks(&meta.region, &meta.shape)
                .map_err(|error| refuse(&format_args!("{error}; have the readers quantise it instead")))?;
            meta.dtype = DType::F8E4M3;
        }
    }
    let TensorSource { memory, first, layout } = tensor;
    let view = View { region: meta.region.clone(), memory, first: *first, layout: layout.clone() };
    Ok((Label { name: name.into(), meta, has_turn: put.has_turn }, view, form))
}

impl Label {
    fn of_scales(&self) -> Result<Self> {
        let mut meta = self.meta.clone();
        (meta.dtype, meta.region) = (DType::F32, fp8::scales_of(&meta.region)?);
        meta.shape = fp8::scales_of(&Region::whole(&meta.shape))?.shape;
        Ok(Self { name: format!("{}{}", self.name, fp8::SCALES_SUFFIX), meta, has_turn: self.has_turn })
    }
}

impl<'a> Item<'a> {
    pub fn view(&self) -> Option<&View<'a, ReadOnly>> {
        if let Body::Elements(view, _) = &self.body { Some(view) } else { None }
    }

    pub fn gpu(&self) -> Option<u32> {
        self.view()?.memory.gpu()
    }

    pub fn is_converted(&self) -> bool {
        matches!(self.body, Body::Elements(_, Form::Converted(_) | Form::BlockFp8))
    }

    /// The room that [`pack`] needs for it.
    pub fn packed_len(&self) -> u64 {
        let has_scales = matches!(self.body, Body::Elements(_, Form::BlockFp8));
        let scales = has_scales.then(|| fp8::scales_of(&self.label.meta.region).ok()).flatten();
        padded(self.label.meta.data_len()) + scales.map_or(0, |scales| padded(4 * scales.volume()))
    }

    /// The put of its elements as they are.
    pub fn put(&self, key: shardwell_store::Key) -> Option<Put<'a>> {
        let (view, meta) = (self.view()?, &self.label.meta);
        let tensor =
            TensorSource { memory: view.memory.reborrow(), first: view.first, layout: view.layout.clone() };
        let (full_shape, offset) = (Some(meta.shape.clone()), Some(meta.region.offset.clone()));
        Some(
            Put::shard(key, tensor, Shard { axes: Vec::new(), full_shape, offset })
                .origin(meta.origin)
                .standalone(),
        )
    }
}

/// Copies items into memory in the form in which they are stored. Those that are not converted must lie where it does.
pub(super) fn pack(call: Call<'_>, items: &[Item<'_>], into: &Target<'_>) -> Result<Vec<Packed>> {
    let (mut packed, mut next, mut copies, mut tasks) = (Vec::new(), 0, Plan::default(), Vec::new());
    let mut place = |label: Label| {
        let view = View::packed(into, &mut next, label.meta.dtype, &label.meta.region)?;
        packed.push(Packed(label, view.first));
        Ok::<_, crate::Error>(view)
    };
    for Item { label, body } in items {
        let Body::Elements(view, form) = body else { continue };
        let stored = place(label.clone())?;
        match form {
            Form::Plain => view.add_to(&mut copies, stored.first)?,
            Form::Converted(_) => tasks.push(Task::convert(view.floats()?, stored.floats()?)),
            Form::BlockFp8 => {
                let scales = place(label.of_scales()?)?.plan()?;
                tasks.push(Task::quantize(&view.region, view.floats()?, stored.plan()?, scales));
            }
        }
    }
    call.mover.engine().gather(into, &copies, call.deadline)?;
    call.mover.engine().compute(&tasks, call.deadline)?;
    Ok(packed)
}

/// What [`pack`] left in this memory.
pub(super) fn unpack<'a>(packed: &[Packed], memory: &'a Source<'a>) -> Result<Vec<Item<'a>>> {
    let item = |Packed(label, offset): &Packed| {
        let view = View::packed(memory, &mut offset.clone(), label.meta.dtype, &label.meta.region)?;
        Ok(Item { label: label.clone(), body: Body::Elements(view, Form::Plain) })
    };
    packed.iter().map(item).collect()
}
