//! Makes up values of any type that serde can decode, so that a release can record every variant of a message.

use std::collections::BTreeSet;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor, value},
};

type Result<T> = std::result::Result<T, value::Error>;

/// An enum's name, its variants, and the one that a value has.
type Choice = (&'static str, &'static [&'static str], u32);

/// Values that together have every variant that many random tries reach. A type's own checks may refuse some tries.
pub fn of<T: Deserialize<'static>>() -> Vec<T> {
    let mut seen = BTreeSet::new();
    let sample = |seed| {
        let mut source = Source { rng: fastrand::Rng::with_seed(seed), count: 0, choices: BTreeSet::new() };
        let value = T::deserialize(&mut source).ok()?;
        source.choices.insert(("any value", &[], 0));
        let is_new = !source.choices.is_subset(&seen);
        seen.append(&mut source.choices);
        is_new.then_some(value)
    };
    (0..200_000).filter_map(sample).collect()
}

struct Source {
    rng: fastrand::Rng,
    count: u8,
    choices: BTreeSet<Choice>,
}

impl Source {
    fn next(&mut self) -> u8 {
        self.count = self.count % 127 + 1;
        self.count
    }

    fn text(&mut self) -> &'static str {
        format!("s{}", self.next()).leak()
    }

    fn choose(&mut self, name: &'static str, variants: &'static [&'static str]) -> u32 {
        let index = self.rng.u32(..variants.len() as u32);
        self.choices.insert((name, variants, index));
        index
    }
}

macro_rules! numbers {
    ($($method:ident => $visit:ident),*) => {$(
        fn $method<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.next().try_into().unwrap())
        }
    )*};
}

impl Deserializer<'static> for &mut Source {
    type Error = value::Error;

    serde::forward_to_deserialize_any!(<V: Visitor<'static>> char identifier ignored_any unit unit_struct);

    numbers!(
        deserialize_u8 => visit_u8, deserialize_u16 => visit_u16, deserialize_u32 => visit_u32,
        deserialize_u64 => visit_u64, deserialize_u128 => visit_u128, deserialize_i8 => visit_i8,
        deserialize_i16 => visit_i16, deserialize_i32 => visit_i32, deserialize_i64 => visit_i64,
        deserialize_f32 => visit_f32, deserialize_f64 => visit_f64
    );

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_bool<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.rng.bool())
    }

    fn deserialize_str<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_str(self.text())
    }

    fn deserialize_string<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.text().as_bytes())
    }

    fn deserialize_byte_buf<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    /// Always some, so that the inner type's layout is recorded.
    fn deserialize_option<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(1, visitor)
    }

    fn deserialize_map<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Items(self, 1))
    }

    fn deserialize_tuple<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Items(self, len))
    }

    fn deserialize_tuple_struct<V: Visitor<'static>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V: Visitor<'static>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'static>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let index = self.choose(name, variants);
        // Each method's own response lies inside a `Result`, so its arms count anew for each value's other choices.
        if name == "Result" {
            let outer = self.choices.iter().filter(|choice| choice.0.ends_with("Response")).copied();
            self.choices.extend(Vec::from_iter(
                outer.map(|(_, all, chosen)| (variants[index as usize], all, chosen)),
            ));
        }
        visitor.visit_enum(Variant(self, index))
    }
}

/// The source, and how many items are left.
struct Items<'s>(&'s mut Source, usize);

impl SeqAccess<'static> for Items<'_> {
    type Error = value::Error;

    fn next_element_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.1)
    }
}

impl MapAccess<'static> for Items<'_> {
    type Error = value::Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.0)
    }
}

struct Variant<'s>(&'s mut Source, u32);

impl EnumAccess<'static> for Variant<'_> {
    type Error = value::Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(value::U32Deserializer::new(self.1))?, self))
    }
}

impl VariantAccess<'static> for Variant<'_> {
    type Error = value::Error;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.0.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'static>>(self, fields: &[&str], visitor: V) -> Result<V::Value> {
        self.0.deserialize_tuple(fields.len(), visitor)
    }
}
