"""From a comparison's runs to its verdict: the numbers, the sentences, `verdict.json` and the page."""
