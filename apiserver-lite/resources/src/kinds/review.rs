//! Objects that are created to ask or order something, and never stored.

use crate::check::Field;
use crate::json::Json;
use crate::rules::Rules;

pub(crate) static BINDING: Rules = Rules {
    validate: |binding| {
        binding.field("target.kind").one_of(&["Node"]);
        binding.field("target.name").require();
    },
    ..Rules::PLAIN
};

pub(crate) static OWN_ACCESS: Rules = Rules { validate: one_question, ..Rules::PLAIN };
pub(crate) static ACCESS: Rules = Rules { validate: about_someone, ..Rules::PLAIN };

pub(crate) static LOCAL_ACCESS: Rules = Rules {
    validate: |review| {
        about_someone(review);
        if review.has("spec.resourceAttributes")
            && review.text("spec.resourceAttributes.namespace") != review.namespace()
        {
            review.field("spec.resourceAttributes.namespace").invalid("must match metadata.namespace");
        }
        if let Some(question) = review.present("spec.nonResourceAttributes") {
            question.invalid("disallowed on this kind of request");
        }
    },
    ..Rules::PLAIN
};

fn one_question(review: &Field) {
    let (resource, path) = (review.field("spec.resourceAttributes"), review.field("spec.nonResourceAttributes"));
    match (resource.is_set(), path.is_set()) {
        (true, true) => path.invalid("cannot be specified in combination with resourceAttributes"),
        (false, false) => {
            resource.invalid("exactly one of nonResourceAttributes or resourceAttributes must be specified")
        }
        _ => {}
    }
}

fn about_someone(review: &Field) {
    one_question(review);
    if review.lacks("spec.user") && review.lacks("spec.groups") {
        review.field("spec.user").invalid("at least one of user or group must be specified");
    }
}
