"""How well a set-up predicts text: alone, against another set-up, or against an endpoint's recorded answers."""
