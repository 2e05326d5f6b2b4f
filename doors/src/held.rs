//! A delivery that a broker's door has passed to a client, and that waits for the client's answer.

use std::ops::Deref;

use waypost_mcl::Delivery;

/// A delivery that returns to its place when it is dropped, and uses no attempt. Connections end all the time, through no
/// fault of their messages.
pub(crate) struct Held(Option<Box<Delivery>>);

impl Held {
    pub(crate) fn new(delivery: Delivery) -> Self {
        Self(Some(Box::new(delivery)))
    }

    pub(crate) fn into_delivery(mut self) -> Delivery {
        *self.0.take().expect("only this method and `drop` take the delivery")
    }
}

impl Deref for Held {
    type Target = Delivery;

    fn deref(&self) -> &Delivery {
        self.0.as_ref().expect("the delivery is there until the end")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        drop(self.0.take().map(|delivery| delivery.interrupt()));
    }
}
