//! The label and the annotations that `apply` puts on objects.

/// `apply --group` puts this on every object.
pub const GROUP_LABEL: &str = "sdewan.akraino.org/group";
/// The object's place in the input, so that the group can be deleted in reverse.
pub const ORDER: &str = "sdewan.akraino.org/order";
/// The namespace that the group was applied from, and belongs to.
pub const GROUP_NAMESPACE: &str = "sdewan.akraino.org/group-namespace";
/// The object's own kind, namespace and name. A copy has the original's.
pub const APPLIED_AS: &str = "sdewan.akraino.org/applied-as";
/// The applications that were steering before this object was written, until they are seen to be steering after it.
pub const UNCHECKED: &str = "sdewan.akraino.org/unchecked";

pub const GROUP_ANNOTATIONS: [&str; 3] = [ORDER, GROUP_NAMESPACE, APPLIED_AS];

/// Each is `labels` or `annotations`, a key and a value.
pub type Marks = Vec<(&'static str, &'static str, String)>;
