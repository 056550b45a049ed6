//! Expressions that work on untyped objects: a webhook's match conditions, and the mapping of a token's claims.

use cel::{ExecutionError, IdedExpr, Value as Cel};
use serde_json::Value;

use super::library::{self, Allowance};
use super::{Node, rules};

/// It has the functions and the limits of a custom resource's rules.
#[derive(Debug)]
pub struct Expression(IdedExpr);

impl Expression {
    pub fn compile(text: &str) -> Result<Self, String> {
        let expression = rules::compile(text, &Node::default())?;
        if expression.references().has_variable("authorizer") {
            return Err("the variable 'authorizer' is not supported".into());
        }
        Ok(Self(expression))
    }

    pub fn holds(&self, variables: &[(&str, &Value)]) -> Result<bool, String> {
        self.evaluate(variables)?.as_bool().ok_or_else(|| "it must evaluate to bool".into())
    }

    pub fn evaluate(&self, variables: &[(&str, &Value)]) -> Result<Value, String> {
        let (allowance, references, mut context) = (Allowance::for_object(), self.0.references(), library::context());
        for (name, value) in variables.iter().filter(|(name, _)| references.has_variable(name)) {
            context.add_variable_from_value(*name, rules::convert(None, value));
        }
        match context.resolve(&self.0) {
            _ if allowance.is_spent() => Err("it ran out of cost budget".into()),
            Ok(value) => to_json(&value).ok_or_else(|| "it must evaluate to a bool, a string or a list".into()),
            Err(ExecutionError::NoSuchKey(key)) => Err(format!("no such key: {key}")),
            Err(error) => Err(error.to_string()),
        }
    }
}

fn to_json(value: &Cel) -> Option<Value> {
    match value {
        Cel::Null => Some(Value::Null),
        Cel::Bool(flag) => Some((*flag).into()),
        Cel::String(text) => Some(text.as_str().into()),
        Cel::List(items) => items.iter().map(to_json).collect(),
        _ => None,
    }
}
