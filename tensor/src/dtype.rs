use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{GeometryError, invalid};

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// The type of a tensor's elements. Names follow torch.
        // The order is part of the stored format: only append.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every supported type.
            pub const ALL: &[DType] = &[$(DType::$variant,)*];

            /// Bytes in one element.
            pub const fn size(self) -> u64 {
                match self { $(DType::$variant => $size,)* }
            }

            /// The name that torch and NumPy use.
            pub const fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)* }
            }
        }
    };
}

dtypes! {
    F32 "float32" 4,
    F64 "float64" 8,
    I8 "int8" 1,
    U8 "uint8" 1,
    I16 "int16" 2,
    U16 "uint16" 2,
    I32 "int32" 4,
    U32 "uint32" 4,
    I64 "int64" 8,
    U64 "uint64" 8,
    Bool "bool" 1,
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F8E4M3 "float8_e4m3fn" 1,
    F8E5M2 "float8_e5m2" 1,
    C64 "complex64" 8,
    C128 "complex128" 16,
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    F8E8M0 "float8_e8m0fnu" 1,
    // As in torch, an element is a byte that holds two values.
    F4E2M1x2 "float4_e2m1fn_x2" 1,
    // torch lacks these two of safetensors' types. An element is three bytes that hold four values.
    F6E2M3x4 "float6_e2m3fn_x4" 3,
    F6E3M2x4 "float6_e3m2fn_x4" 3,
    F8E5M3Fnu "float8_e5m3fnu" 1,
    C32 "complex32" 4,
    BC32 "bcomplex32" 4,
    Bits8 "bits8" 1,
    Bits16 "bits16" 2,
    Bits1x8 "bits1x8" 1,
    Bits2x4 "bits2x4" 1,
    Bits4x2 "bits4x2" 1,
    // As in torch, each of these takes a whole byte.
    I1 "int1" 1,
    I2 "int2" 1,
    I3 "int3" 1,
    I4 "int4" 1,
    I5 "int5" 1,
    I6 "int6" 1,
    I7 "int7" 1,
    U1 "uint1" 1,
    U2 "uint2" 1,
    U3 "uint3" 1,
    U4 "uint4" 1,
    U5 "uint5" 1,
    U6 "uint6" 1,
    U7 "uint7" 1,
}

impl DType {
    /// The first version of the protocol and of the log that has this type.
    #[doc(hidden)]
    pub const fn first_version(self) -> u16 {
        if self as u8 <= Self::C128 as u8 { 1 } else { 2 }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = GeometryError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        DType::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let known: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
            invalid!("dtype {name:?} is not supported; use one of {}", known.join(", "))
        })
    }
}

/// A Rust type that can be a tensor's element.
pub trait Element: bytemuck::Pod {
    /// The matching stored type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}

elements!(
    f32 => F32, f64 => F64, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32,
    i64 => I64, u64 => U64, half::f16 => F16, half::bf16 => BF16
);
