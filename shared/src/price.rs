//! What an hour of one model of card costs.

use std::str::FromStr;

use crate::api::ModelPattern;

#[derive(Clone, Debug)]
pub struct Price {
    model: ModelPattern,
    per_hour: f64,
}

impl Price {
    /// The longest name that matches counts, so that `A100-SXM4-80GB` can cost more than `A100`.
    pub fn of(prices: &[Self], model: &str) -> Option<f64> {
        let matching = prices.iter().filter(|price| price.model.matches(model));
        matching.max_by_key(|price| price.model.to_string().len()).map(|price| price.per_hour)
    }
}

impl FromStr for Price {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let price = text.rsplit_once('=').and_then(|(model, price)| {
            let per_hour =
                price.trim().parse().ok().filter(|price: &f64| price.is_finite() && *price >= 0.0)?;
            Some(Self { model: ModelPattern::words(model)?, per_hour })
        });
        price.ok_or("write a model and the price of one card for an hour, as in A100=3.20")
    }
}
