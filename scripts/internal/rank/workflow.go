package main

import (
	"context"
	"fmt"

	"github.com/nexusd/nexusd/internal/mcp"
)

const workflowTool = "workflow_template_manage"

// tally counts how goals were matched. A template is recommended if it is to be used or considered.
type tally struct {
	// first, right and wrong are of the goals that a template fits.
	first, right, wrong int
	// needless is of the goals that none fits.
	needless int
}

// measureWorkflow prints a line for keywords alone, and one with vectors. It returns the share of the goals that the
// vectors turn to a right recommendation, less those that they turn to a wrong one.
func measureWorkflow(ctx context.Context, b *broker, c collection, o options) (gain float64, err error) {
	for _, d := range c.documents {
		if err := b.publish(ctx, d); err != nil {
			return 0, fmt.Errorf("template %s: %w", d.ID, err)
		}
	}
	fitting := len(c.judged())
	fmt.Printf("%s: %d templates, %d goals that one fits, %d that none fits\n", c.name, len(c.documents), fitting,
		len(c.queries)-fitting)
	before, err := b.matchAll(ctx, c, "keywords")
	if err != nil || o.model == "" {
		return 0, err
	}
	if err := b.configure(ctx, o.embeddingSettings()); err != nil {
		return 0, err
	}
	after, err := b.matchAll(ctx, c, "hybrid")
	return float64(after.balance()-before.balance()) / float64(len(c.queries)), err
}

func (t tally) balance() int { return t.right - t.wrong - t.needless }

func (b *broker) publish(ctx context.Context, d record) error {
	return b.api.Call(ctx, workflowTool, string(mcp.Encode(map[string]any{"action": "publish",
		"template": map[string]any{
			"id": d.ID, "version": "1", "title": d.Title, "description": d.Text,
			"match":                 map[string]any{"keywords": d.Keywords},
			"steps":                 []map[string]string{{"id": "do", "title": d.Title, "phase": "execute"}},
			"completion_conditions": []string{"Done"},
		}}))).Err()
}

type matching struct {
	Candidates  []struct{ ID string }
	Recommended string
	Status      string `json:"vector_index_status"`
	Note        string `json:"vector_note"`
}

func (m matching) outage() string {
	if m.Status == "unavailable" {
		return m.Note
	}
	return ""
}

func (b *broker) matchAll(ctx context.Context, c collection, way string) (t tally, err error) {
	for _, goal := range c.queries {
		m, err := callUntilWhole(ctx, b, workflowTool, map[string]any{"action": "match", "goal": goal.Text},
			matching.outage)
		if err != nil {
			return t, fmt.Errorf("goal %s: %w", goal.ID, err)
		}
		first := len(m.Candidates) > 0 && c.grades[goal.ID][m.Candidates[0].ID] > 0
		if first {
			t.first++
		}
		switch {
		case m.Recommended == "plain_task":
		case first:
			t.right++
		case c.grades[goal.ID] != nil:
			t.wrong++
		default:
			t.needless++
		}
	}
	fmt.Printf("  %-9slisted first %d; recommended: right %d, wrong %d, though none fits %d\n", way, t.first, t.right,
		t.wrong, t.needless)
	return t, nil
}
