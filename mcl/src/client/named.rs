//! The [`Named`] conversion, which lets the client's methods take either text or a parsed value.

use super::Result;
use crate::{Address, ListName, Pattern, Qos, QueueName, Recipients, SiteName, Topic};

/// An argument that is either a `T` or text to be parsed as one. `T` is an address, a name, a topic, a pattern or a
/// [`Qos`].
///
/// Invalid text is reported as [`Invalid`](crate::ErrorKind::Invalid) when the operation is awaited. Only this crate
/// implements the trait.
pub trait Named<T> {
    /// Returns the value, parsing it first if it is text.
    #[doc(hidden)]
    fn named(self) -> Result<T>;
}

macro_rules! named {
    ($($name:ty),*) => {$(
        impl Named<$name> for $name {
            fn named(self) -> Result<$name> {
                Ok(self)
            }
        }

        impl Named<$name> for &$name {
            fn named(self) -> Result<$name> {
                Ok(self.clone())
            }
        }

        named!($name: &str, &String, String);
    )*};
    ($name:ty: $($text:ty),*) => {$(
        impl Named<$name> for $text {
            fn named(self) -> Result<$name> {
                Ok(self.parse()?)
            }
        }
    )*};
}

named!(Address, ListName, Pattern, Qos, QueueName, Recipients, SiteName, Topic);

impl Named<Recipients> for Address {
    fn named(self) -> Result<Recipients> {
        Ok(self.into())
    }
}

impl Named<Recipients> for &Address {
    fn named(self) -> Result<Recipients> {
        Ok(self.clone().into())
    }
}
