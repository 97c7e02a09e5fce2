//! What a pull is given, and how that is checked against a version.

use shardwell_tensor::{DType, Region, Selection, ViewOp, Window, fp8};
use shardwell_transport::{Float, Writable};

use super::pieces::{Piece, Scales, Stored};
use crate::{
    Result, TensorTarget,
    client::weights::{TensorSpec, manifest::Manifest, view::View},
    error::invalid,
};

/// One item of [`Client::pull`](crate::Client::pull): a part of a named tensor, and where it goes.
#[derive(Debug)]
pub struct Pull<'a> {
    pub(super) name: String,
    selection: Selection,
    view: &'a [ViewOp],
    target: TensorTarget<'a>,
    /// Present if blocks of FP8 are involved.
    scales: Option<Option<TensorTarget<'a>>>,
}

impl<'a> Pull<'a> {
    /// A whole tensor. Between float32, bfloat16 and float16 it is converted to the target's type.
    pub fn new(name: impl Into<String>, target: TensorTarget<'a>) -> Self {
        Self { name: name.into(), selection: Selection::default(), view: &[], target, scales: None }
    }

    /// Takes only a rank's shard, or slices.
    pub fn select(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Takes only what a chain of view operations shows of the selection. That must be a box of the tensor.
    pub fn view(self, view: &'a [ViewOp]) -> Self {
        Self { view, ..self }
    }

    /// Fills a `float8_e4m3fn` target, and `scales` with a float32 for each 128 x 128 block of its last two dimensions. A
    /// tensor of floats is quantised, and the selection must have whole blocks.
    pub fn block_fp8(self, scales: TensorTarget<'a>) -> Self {
        Self { scales: Some(Some(scales)), ..self }
    }

    /// Fills a target of floats from a tensor that was published as blocks of FP8.
    pub fn dequantized(self) -> Self {
        Self { scales: Some(None), ..self }
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = &TensorTarget<'a>> {
        [&self.target].into_iter().chain(self.scales.iter().flatten())
    }

    /// Adds the pieces for its tensor, which is one of the manifest's.
    pub(super) fn resolve<'p>(&'p self, manifest: &'p Manifest, pieces: &mut Vec<Piece<'p>>) -> Result<()> {
        let (name, (spec, shards)) = (&self.name, &manifest[&self.name]);
        let refuse = |cause: &dyn std::fmt::Display| invalid!("tensor {name:?}: {cause}");
        let place = || {
            let selected = self.selection.region(&spec.shape)?;
            let mut window = Window::of(&selected.shape, self.view)?;
            window.region.offset.iter_mut().zip(selected.offset).for_each(|(start, base)| *start += base);
            window.arrange(&self.target.layout).map(|layout| (window.region, layout))
        };
        let (region, layout) = place().map_err(|cause| refuse(&cause))?;
        if layout.may_overlap() || self.scales.iter().flatten().any(|scales| scales.layout.may_overlap()) {
            return Err(refuse(&"the target's elements share memory, as in a broadcast view"));
        }
        let (from, to, is_float) = (spec.dtype, layout.dtype(), |dtype| Float::of(dtype).is_some());
        let view = View { region, memory: &self.target.memory, first: self.target.first, layout };
        let mut piece = Piece::plain(Stored { dtype: from, shards }, view);
        let stored_scales = || self.stored_scales(manifest, spec).map_err(|cause| refuse(&cause));
        match &self.scales {
            None | Some(None) if from == to || (is_float(from) && is_float(to)) => {}
            Some(None) if from == DType::F8E4M3 && is_float(to) => {
                piece.scales = Scales::From(stored_scales()?)
            }
            Some(Some(scales)) if to == DType::F8E4M3 && (from == to || is_float(from)) => {
                let scales =
                    self.place_scales(scales, &piece.view.region, spec).map_err(|cause| refuse(&cause))?;
                match from == to {
                    true => pieces.push(Piece::plain(stored_scales()?, scales)),
                    false => piece.scales = Scales::To(scales),
                }
            }
            Some(Some(_)) => return Err(refuse(&format_args!("{from} cannot be quantised to {to}"))),
            _ => return Err(invalid!("tensor {name:?} is {from}, which cannot be converted to {to}")),
        }
        pieces.push(piece);
        Ok(())
    }

    fn stored_scales<'p>(&self, manifest: &'p Manifest, values: &TensorSpec) -> Result<Stored<'p>> {
        let name = format!("{}{}", self.name, fp8::SCALES_SUFFIX);
        let shape = fp8::scales_of(&Region::whole(&values.shape))?.shape;
        match manifest.get(&name) {
            Some((spec, shards)) if (spec.dtype, &spec.shape) == (DType::F32, &shape) => {
                Ok(Stored { dtype: spec.dtype, shards })
            }
            _ => Err(invalid!("the version has no scales {name:?} of float32 {shape:?}")),
        }
    }

    fn place_scales<'p>(
        &self,
        scales: &'p TensorTarget<'_>,
        values: &Region,
        spec: &TensorSpec,
    ) -> Result<View<'p, Writable>> {
        let (region, layout) = (fp8::scales_of(values)?, scales.layout.clone());
        fp8::check_whole_blocks(values, &spec.shape)?;
        if !self.view.is_empty() {
            return Err(invalid!("blocks of FP8 cannot be pulled through a view"));
        }
        if (layout.dtype(), layout.shape()) != (DType::F32, &region.shape[..]) {
            return Err(invalid!(
                "its scales are float32 {:?}, not {} {:?}",
                region.shape,
                layout.dtype(),
                layout.shape()
            ));
        }
        Ok(View { region, memory: &scales.memory, first: scales.first, layout })
    }
}
