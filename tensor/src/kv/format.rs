//! Every engine format, read as planes of blocks.

use std::{fmt, str::FromStr};

use super::MAX_LAYERS;
use crate::{DType, GeometryError, Layout, invalid};

/// How an engine arranges its KV tensors. The name spells it: `_X_` separates levels of lists, and the last part
/// gives each tensor's dimensions. Names and numbers are LMCache's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvFormat(&'static str);

const NAMES: [&str; 19] = [
    "NB_NL_TWO_BS_NH_HS",
    "NL_X_TWO_NB_BS_NH_HS",
    "NL_X_NB_TWO_BS_NH_HS",
    "NL_X_NB_BS_HS",
    "TWO_X_NL_X_NBBS_NH_HS",
    "NL_X_NBBS_ONE_HS",
    "NL_X_TWO_NB_NH_BS_HS",
    "NL_X_NB_TWO_NH_BS_HS",
    "NB_NL_TWO_NH_BS_HS",
    "TWO_X_NL_X_NB_BS_NH_HS",
    "NL_X_NB_NH_BS_TWO_HS",
    "NL_X_NB_BS_NH_TWO_HS",
    "NL_X_NB_NH_BS_CS",
    "NL_X_NB_BS_NH_CS",
    "NL_X_NB_BSV_BSS",
    "NL_X_TWO_NB_NH_ONE_BS_HS",
    "NL_X_TWO_X_NB_BS_NH_HS",
    "NL_X_NP_X_NB_BS_ONE_HS",
    "NL_X_NB_BS_NH_HS",
];

/// In vLLM's sparse indexer a block holds all its slots' values, and then all their scales.
const INDEXER: KvFormat = KvFormat(NAMES[14]);
const INDEXER_WIDTHS: [u64; 2] = [128, 4];

/// A layer's keys, its values, or another part of its state.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plane {
    /// Its tensor, counted through all lists.
    pub tensor: usize,
    /// Bytes from that tensor's first element to its own.
    pub offset: i64,
    /// Blocks, slots in a block, heads, and elements in a head.
    pub layout: Layout,
}

/// At least one plane. All have the same dtype, blocks, slots and heads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layer {
    pub format: KvFormat,
    pub planes: Vec<Plane>,
}

impl KvFormat {
    /// All of them, by number.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.into_iter().map(Self)
    }

    /// Whether its layers have no heads, and so are the same on all tensor-parallel ranks.
    pub fn is_mla(self) -> bool {
        !self.0.contains("NH")
    }

    /// 2 if keys and values lie apart, else 1.
    pub fn kv_size(self) -> u64 {
        1 + u64::from(self.0.contains("TWO") && !self.0.ends_with("TWO_HS"))
    }

    /// vLLM's format for one layer's tensor, or for the one tensor of all layers.
    pub fn detect(tensor: &Layout, heads_first: bool) -> Result<Self, GeometryError> {
        let either = |slots_first: usize, other: usize| if heads_first { other } else { slots_first };
        let number = match *tensor.shape() {
            [_, _, 2, _, _, _] => either(0, 8),
            [2, _, _, _, _] => either(1, 6),
            [_, 2, _, _, _] => either(2, 7),
            [_, _, _, _] => either(13, 12),
            [_, _, 132] if tensor.dtype() == DType::U8 => 14,
            [_, _, _] => 3,
            ref shape => return Err(invalid!("a KV tensor of shape {shape:?} is in no format of vLLM's")),
        };
        Ok(Self(NAMES[number]))
    }

    /// Reads a list whose items are each one tensor or a list of them. There is one format, or one for each item.
    /// `block_slots` is for the formats that do not show it.
    pub fn layers(
        formats: &[Self],
        items: &[Vec<Layout>],
        block_slots: u64,
    ) -> Result<Vec<Layer>, GeometryError> {
        let count: usize = items.iter().map(Vec::len).sum();
        if !(1..=MAX_LAYERS).contains(&count) || formats.is_empty() {
            return Err(invalid!("a KV cache needs a format, and from 1 to {MAX_LAYERS} tensors"));
        }
        let mut numbers = 0..;
        let mut items: Vec<Vec<_>> =
            items.iter().map(|item| item.iter().zip(&mut numbers).collect()).collect();
        if formats[0].0.starts_with("TWO_X") {
            let Some([keys, values]) = items.as_array().filter(|[keys, values]| keys.len() == values.len())
            else {
                return Err(invalid!("{} is a list of K layers and a list of as many V layers", formats[0]));
            };
            items = keys.iter().zip(values).map(|(key, value)| vec![*key, *value]).collect();
        }
        if formats.len() != items.len() && formats.iter().any(|format| *format != formats[0]) {
            return Err(invalid!("{} formats were given for {} layers", formats.len(), items.len()));
        }
        let mut layers = Vec::new();
        for (item, &format) in items.iter().zip(formats.iter().cycle()) {
            let fits = match format.0.matches("_X_").count() {
                2 if format.0.contains("NP") => !item.is_empty(),
                2 => item.len() == 2,
                _ => item.len() == 1,
            };
            if !fits {
                return Err(invalid!("a layer in {format} cannot have {} tensors", item.len()));
            }
            let mut parts = Vec::new();
            for (layout, number) in item {
                parts.push(format.planes(*number, layout, block_slots)?);
            }
            let parts = if parts.len() > 1 { vec![parts.concat().concat()] } else { parts.concat() };
            layers.extend(parts.into_iter().map(|planes| Layer { format, planes }));
            if layers.len() > MAX_LAYERS {
                return Err(invalid!("a KV cache has at most {MAX_LAYERS} layers"));
            }
        }
        let outline = |plane: &Plane| (plane.layout.dtype(), plane.layout.shape()[..3].to_vec());
        match layers
            .iter()
            .position(|layer| layer.planes.iter().any(|p| outline(p) != outline(&layer.planes[0])))
        {
            Some(layer) => Err(invalid!("the tensors of layer {layer} differ in dtype, blocks or heads")),
            None => Ok(layers),
        }
    }

    /// The planes of each layer that one tensor holds.
    fn planes(
        self,
        tensor: usize,
        layout: &Layout,
        block_slots: u64,
    ) -> Result<Vec<Vec<Plane>>, GeometryError> {
        let (dtype, shape, strides) = (layout.dtype(), layout.shape(), layout.strides());
        let misfit = || invalid!("a {dtype} tensor of shape {shape:?} is not in {self}");
        let plane = |offset: i64, axes: [(u64, i64); 4]| {
            let layout = Layout::strided(dtype, &axes.map(|axis| axis.0), &axes.map(|axis| axis.1))?;
            Ok(Plane { tensor, offset, layout })
        };
        let names: Vec<_> = self.0.rsplit("_X_").take(1).flat_map(|dims| dims.split('_')).collect();
        let allowed = |(name, extent): (&&str, &u64)| match *name {
            "TWO" => *extent == 2,
            "ONE" => *extent == 1,
            "NL" => (1..=MAX_LAYERS as u64).contains(extent),
            _ => *extent > 0,
        };
        if names.len() != shape.len() || !names.iter().zip(shape).all(allowed) {
            return Err(misfit());
        }
        if self == INDEXER {
            if (dtype, shape[2], &strides[1..]) != (DType::U8, 132, &[132, 1]) {
                return Err(misfit());
            }
            let part = |(width, before): (u64, u64)| {
                let axes = [(shape[0], strides[0]), (shape[1], width as i64), (1, 0), (width, 1)];
                plane((before * shape[1]) as i64, axes)
            };
            let parts = INDEXER_WIDTHS.into_iter().zip([0, INDEXER_WIDTHS[0]]).map(part);
            return Ok(vec![parts.collect::<Result<_, _>>()?]);
        }
        let find = |name| names.iter().position(|known| *known == name).map(|dim| (shape[dim], strides[dim]));
        let axis = |name| find(name).unwrap_or((1, 0));
        let (blocks, slots) = match find("NBBS") {
            None => (axis("NB"), axis("BS")),
            Some((all, stride)) if (1..=all).contains(&block_slots) => {
                ((all / block_slots, stride * block_slots as i64), (block_slots, stride))
            }
            Some((all, _)) => return Err(invalid!("{all} slots hold no block of {block_slots}")),
        };
        // Keys and values that lie side by side are taken apart, as every other format has them.
        let (parts, elements) = match find("CS") {
            Some((both, stride)) if both % 2 == 0 => ((2, stride * (both / 2) as i64), (both / 2, stride)),
            Some(odd) => ((1, 0), odd),
            None => (axis("TWO"), axis("HS")),
        };
        let offsets = |(count, stride): (u64, i64)| (0..count as i64).map(move |index| index * stride);
        let layer = |first| {
            offsets(parts).map(|part| plane(first + part, [blocks, slots, axis("NH"), elements])).collect()
        };
        offsets(axis("NL")).map(layer).collect()
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl FromStr for KvFormat {
    type Err = GeometryError;

    fn from_str(name: &str) -> Result<Self, GeometryError> {
        let known = Self::all().find(|format| format.0.eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| invalid!("{name:?} is not a KV format; they are {}", NAMES.join(", ")))
    }
}

impl Layer {
    pub fn dtype(&self) -> DType {
        self.planes[0].layout.dtype()
    }

    /// Blocks, slots in a block, heads, and the elements of a head in each of [`KvFormat::kv_size`] parts.
    pub fn shape(&self) -> [u64; 4] {
        let (shape, widths) =
            (self.planes[0].layout.shape(), self.planes.iter().map(|p| p.layout.shape()[3]));
        [shape[0], shape[1], shape[2], widths.sum::<u64>() / self.format.kv_size()]
    }
}
