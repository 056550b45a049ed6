//! Expressions that ask a question of untyped objects, such as a webhook's match conditions.

use cel::{ExecutionError, IdedExpr, Value as Cel};
use serde_json::Value;

use super::library::{self, Allowance};
use super::{Node, rules};

/// A compiled expression that gives a boolean. It has the functions and the limits of a custom resource's rules.
#[derive(Debug)]
pub struct Condition(IdedExpr);

impl Condition {
    pub fn compile(text: &str) -> Result<Self, String> {
        let expression = rules::compile(text, &Node::default())?;
        if expression.references().has_variable("authorizer") {
            return Err("the variable 'authorizer' is not supported".into());
        }
        Ok(Self(expression))
    }

    pub fn holds(&self, variables: &[(&str, &Value)]) -> Result<bool, String> {
        let (allowance, references, mut context) = (Allowance::for_object(), self.0.references(), library::context());
        for (name, value) in variables.iter().filter(|(name, _)| references.has_variable(name)) {
            context.add_variable_from_value(*name, rules::convert(None, value));
        }
        match context.resolve(&self.0) {
            _ if allowance.is_spent() => Err("it ran out of cost budget".into()),
            Ok(Cel::Bool(holds)) => Ok(holds),
            Ok(_) => Err("it must evaluate to bool".into()),
            Err(ExecutionError::NoSuchKey(key)) => Err(format!("no such key: {key}")),
            Err(error) => Err(error.to_string()),
        }
    }
}
