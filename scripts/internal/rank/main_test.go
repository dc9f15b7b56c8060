package main

import (
	"math"
	"testing"
)

func TestScoreAgreesWithTheDefinition(t *testing.T) {
	ndcg, recall := score([]string{"x", "b", "a"}, map[string]float64{"a": 2, "b": 1, "c": 1})
	want := (1/math.Log2(3) + 2/2.0) / (2 + 1/math.Log2(3) + 1/2.0)
	if math.Abs(ndcg-want) > 1e-12 || recall != 2.0/3 {
		t.Fatalf("got %v and %v, want %v and 2/3", ndcg, recall, want)
	}
}
