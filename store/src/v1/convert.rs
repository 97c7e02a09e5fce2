//! Turns types in memory into their frozen layouts, and back.

use shardwell_tensor::TensorMeta;

use crate::{
    AllocationId, Extent, Extents, GroupId, Key, Namespace, NodeId, SessionId, Ticket, WriterId,
    models::Which,
};

/// Like `Into`, but it reaches into lists, options, results and tuples.
pub trait Convert<To> {
    fn convert(self) -> To;
}

impl<A: Convert<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<A: Convert<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(A::convert)
    }
}

impl<A: Convert<B>, B, E: Convert<F>, F> Convert<Result<B, F>> for Result<A, E> {
    fn convert(self) -> Result<B, F> {
        self.map(A::convert).map_err(E::convert)
    }
}

impl<A: Convert<X>, B: Convert<Y>, X, Y> Convert<(X, Y)> for (A, B) {
    fn convert(self) -> (X, Y) {
        (self.0.convert(), self.1.convert())
    }
}

impl<A: Convert<X>, B: Convert<Y>, C: Convert<Z>, X, Y, Z> Convert<(X, Y, Z)> for (A, B, C) {
    fn convert(self) -> (X, Y, Z) {
        (self.0.convert(), self.1.convert(), self.2.convert())
    }
}

macro_rules! same_in_every_version {
    ($($type:ty),*) => {$(
        impl Convert<$type> for $type {
            fn convert(self) -> Self {
                self
            }
        }
    )*};
}

same_in_every_version!((), bool, u8, u32, u64, String, std::num::NonZero<u32>);
// These have no frozen copy. The tests of golden bytes fail if one of them changes.
same_in_every_version!(AllocationId, GroupId, Key, Namespace, NodeId, SessionId, Ticket, WriterId);
same_in_every_version!(Extent, Extents, Which, std::sync::Arc<TensorMeta>);

/// Defines the frozen layout of each type in memory, with [`Convert`] in both directions.
///
/// The conversions name every field and variant. So when a type in memory gains one, they stop compiling until its
/// author has said what version 1 does without it. For a struct, that is the field's value under `without`. For an
/// enum, it goes into `freezing` and `thawing` arms.
#[macro_export]
macro_rules! frozen {
    () => {};
    (
        struct $name:ident = $current:ty {
            $($field:ident: $type:ty),* $(,)? $(; without { $($newer:ident: $value:expr),* })?
        }
        $($rest:tt)*
    ) => {
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
        pub struct $name { $($field: $type),* }

        const _: () = {
            type Current = $current;
            impl $crate::v1::Convert<$name> for Current {
                fn convert(self) -> $name {
                    let Self { $($field,)* $($($newer: _),*)? } = self;
                    $name { $($field: $crate::v1::Convert::convert($field)),* }
                }
            }
            impl $crate::v1::Convert<Current> for $name {
                fn convert(self) -> Current {
                    Current { $($field: $crate::v1::Convert::convert(self.$field),)* $($($newer: $value),*)? }
                }
            }
        };
        $crate::frozen!($($rest)*);
    };
    (
        enum $name:ident = $current:ty {
            $($variant:ident $(($($item:ident: $item_type:ty),*))? $({ $($field:ident: $type:ty),* })?),* $(,)?
            $(; freezing { $($freezing:tt)* } thawing { $($thawing:tt)* })?
        }
        $($rest:tt)*
    ) => {
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($variant $(($($item_type),*))? $({ $($field: $type),* })?),* }

        const _: () = {
            type Current = $current;
            impl $crate::v1::Convert<$name> for Current {
                fn convert(self) -> $name {
                    match self {
                        $($($freezing)*)?
                        $(Self::$variant $(($($item),*))? $({ $($field),* })? => $name::$variant
                            $(($($crate::v1::Convert::convert($item)),*))?
                            $({ $($field: $crate::v1::Convert::convert($field)),* })?,)*
                    }
                }
            }
            impl $crate::v1::Convert<Current> for $name {
                fn convert(self) -> Current {
                    match self {
                        $($($thawing)*)?
                        $(Self::$variant $(($($item),*))? $({ $($field),* })? => Current::$variant
                            $(($($crate::v1::Convert::convert($item)),*))?
                            $({ $($field: $crate::v1::Convert::convert($field)),* })?,)*
                    }
                }
            }
        };
        $crate::frozen!($($rest)*);
    };
}
