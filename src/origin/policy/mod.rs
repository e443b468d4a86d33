//! What all origins share: when a request may start, when it is tried again, and when it is sent twice.
//!
//! An origin says what a try is and what its answers mean, as a [`Service`]. A transfer that nobody waits for
//! first takes a [`Place`] in its direction's [`Window`]. Each try then takes a slot at the link's gate.

mod body;
mod call;
mod gate;
mod limit;
mod link;
mod pacer;
mod straggler;
mod urgency;
mod width;
mod window;

pub use self::body::{Body, Chunks, Pieces, Ranges, Reply, hedged};
pub use self::call::{Answer, Call, Contact, Cure, Fault, Kind, Progress, Service};
pub use self::gate::Ticket;
pub use self::link::Link;
pub use self::pacer::Pacer;
pub use self::urgency::{Priority, Urgency};
pub use self::window::{Place, Window};
