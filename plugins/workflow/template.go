package workflow

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	active  = "active"
	retired = "retired"
)

// template is one version. The hash depends on the order of these fields.
type template struct {
	ID                string     `json:"id"`
	Version           string     `json:"version"`
	Title             string     `json:"title"`
	Description       string     `json:"description,omitempty"`
	SourceEvolutionID string     `json:"source_evolution_id,omitempty"`
	Status            string     `json:"status"`
	Match             matchRules `json:"match"`
	Conditions        []string   `json:"completion_conditions"`
	Steps             []step     `json:"steps"`
	Contract          *contract  `json:"contract,omitempty"`
	AllowLong         bool       `json:"allow_long_template,omitempty"`
	LongReason        string     `json:"long_template_reason,omitempty"`
	Hash              string     `json:"hash,omitempty"`
	PublishedAt       time.Time  `json:"published_at,omitzero"`
	RetiredAt         time.Time  `json:"retired_at,omitzero"`
}

type matchRules struct {
	Keywords []string `json:"keywords,omitempty"`
	Devices  []string `json:"devices,omitempty"`
	Type     string   `json:"type,omitempty"`
}

type step struct {
	ID    string `json:"id"`
	Title string `json:"title"`
	Phase string `json:"phase"`
}

type contract struct {
	Inputs           []string `json:"inputs"`
	Outputs          []string `json:"outputs"`
	Authority        []string `json:"authority"`
	ForbiddenChanges []string `json:"forbidden_changes"`
	Validation       []string `json:"validation"`
	NextSkill        string   `json:"next_skill,omitempty"`
}

// withStatus returns t with a new status, the time of that change, and a new hash.
func (t template) withStatus(status string, when time.Time) template {
	t.Status = status
	if status == active {
		t.PublishedAt = when
	} else {
		t.RetiredAt = when
	}
	t.Hash = t.hashAs(status)
	return t
}

// hashAs is the hash that t has with this status. It covers none of the times.
func (t template) hashAs(status string) string {
	t.Status = status
	t.Hash, t.PublishedAt, t.RetiredAt = "", time.Time{}, time.Time{}
	return fmt.Sprintf("sha256:%x", sha256.Sum256(encode(t)))
}

func now() time.Time { return time.Now().UTC().Truncate(time.Second) }

type summary struct {
	ID          string    `json:"id"`
	Version     string    `json:"version"`
	Title       string    `json:"title"`
	Description string    `json:"description,omitempty"`
	Status      string    `json:"status"`
	SizeBytes   int       `json:"size_bytes"`
	UpdatedAt   time.Time `json:"updated_at"`
	StepCount   int       `json:"step_count"`
	Keywords    []string  `json:"keywords,omitempty"`
	// Only a list with one entry to an id has the counts.
	VersionCount int `json:"version_count,omitempty"`
	ActiveCount  int `json:"active_count,omitempty"`
	RetiredCount int `json:"retired_count,omitempty"`
}

func (t template) summary() summary {
	updated := t.PublishedAt
	if t.Status == retired {
		updated = t.RetiredAt
	}
	return summary{
		ID: t.ID, Version: t.Version, Title: t.Title, Description: t.Description, Status: t.Status,
		SizeBytes: len(encode(t)), UpdatedAt: updated, StepCount: len(t.Steps), Keywords: t.Match.Keywords,
	}
}

// encode is for this package's own types, which always encode. It escapes <, > and &, as the hash needs.
func encode(value any) []byte {
	encoded, _ := json.Marshal(value)
	return encoded
}

var (
	releasePattern = regexp.MustCompile(`^v?(\d+(?:\.\d+)*)`)
	partPattern    = regexp.MustCompile(`\d+|[a-z]+`)
)

// compareVersions orders as Semantic Versioning does, but takes any version that a
// template may have: v2, 1.0, 1.2.3.4, 2027.01.05 and rc10 after rc9.
func compareVersions(a, b string) int {
	releaseA, suffixA := splitVersion(a)
	releaseB, suffixB := splitVersion(b)
	if order := slices.CompareFunc(releaseA, releaseB, compareParts); order != 0 {
		return order
	}
	if len(suffixA) == 0 || len(suffixB) == 0 {
		return cmp.Compare(len(suffixB), len(suffixA)) // a release follows its pre-releases
	}
	return slices.CompareFunc(suffixA, suffixB, compareParts)
}

// splitVersion returns the leading numbers, less zeros at their end, and the numbers and words after them.
func splitVersion(version string) (release, suffix []string) {
	version = strings.ToLower(version)
	if found := releasePattern.FindStringSubmatch(version); found != nil {
		release = strings.Split(found[1], ".")
		version = version[len(found[0]):]
	}
	for len(release) > 0 && strings.Trim(release[len(release)-1], "0") == "" {
		release = release[:len(release)-1]
	}
	return release, partPattern.FindAllString(version, -1)
}

// compareParts puts numbers, of any length, before words.
func compareParts(a, b string) int {
	if a[0] > '9' || b[0] > '9' {
		return strings.Compare(a, b)
	}
	a = strings.TrimLeft(a, "0")
	b = strings.TrimLeft(b, "0")
	return cmp.Or(cmp.Compare(len(a), len(b)), strings.Compare(a, b))
}
