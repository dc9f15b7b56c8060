package notes

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	defaultResults = 8
	maxResults     = 100
	maxQueryBytes  = 1024
	pageSize       = 200

	wholeQueryPoints = 12
)

// searchable is a note's title, summary, tags, path and category, folded.
type searchable [5]string

var fieldPoints = [len(searchable{})]int{8, 5, 4, 3, 2}

func searchableOf(m metadata) searchable {
	// What every path has would match every note.
	name := m.Path[len(pathRoot) : len(m.Path)-len(pathExtension)]
	return searchable{
		textutil.Fold(m.Title), textutil.Fold(m.Summary), textutil.Fold(strings.Join(m.Tags, "\n")),
		textutil.Fold(name), textutil.Fold(categoryOf(m.Path)),
	}
}

func (s searchable) score(terms []string, whole string) (score int) {
	bonus := 0
	for i, field := range s {
		for _, term := range terms {
			if strings.Contains(field, term) {
				score += fieldPoints[i]
			}
		}
		if strings.Contains(field, whole) {
			bonus = wholeQueryPoints
		}
	}
	return score + bonus
}

type summary struct {
	reference
	Category       string    `json:"category,omitempty"`
	Title          string    `json:"title,omitempty"`
	Summary        string    `json:"summary,omitempty"`
	Tags           []string  `json:"tags,omitempty"`
	UpdatedAt      time.Time `json:"updated_at"`
	ContainsSecret bool      `json:"contains_secret"`
	Score          int       `json:"score,omitempty"`
}

func (n *note) summarize(score int) summary {
	return summary{n.reference(), categoryOf(n.Path), n.Title, n.Summary, n.Tags, n.UpdatedAt, n.ContainsSecret, score}
}

type searchHits struct {
	envelope
	Query        string    `json:"query"`
	Results      []summary `json:"results"`
	Count        int       `json:"count"`
	MetadataOnly bool      `json:"metadata_only"`
}

// search also finds a note by its id, so that an audit record can be traced.
func (v *vault) search(ctx context.Context, query string, limit int) (searchHits, error) {
	query = oneLine(query)
	if query == "" {
		return searchHits{}, sdk.Errorf(codeMissingQuery, "query is required.")
	}
	whole := textutil.Fold(textutil.Truncate(query, maxQueryBytes))
	terms := strings.FieldsFunc(whole, func(r rune) bool {
		return !unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark) && r != '-' && r != '_'
	})
	terms = slices.Compact(slices.Sorted(slices.Values(terms)))
	if len(terms) == 0 || len(query) > maxQueryBytes {
		return searchHits{}, sdk.Errorf(codeInvalidQuery,
			"query needs a letter or digit, and may have %d bytes.", maxQueryBytes)
	}
	if limit <= 0 || limit > maxResults {
		limit = defaultResults
	}
	x, err := v.open(ctx)
	if err != nil {
		return searchHits{}, err
	}
	scores := map[*note]int{}
	for _, n := range x.byPath {
		if n.id == whole {
			scores[n] = wholeQueryPoints
		} else if score := n.searchable.score(terms, whole); score > 0 {
			scores[n] = score
		}
	}
	bestFirst := func(a, b *note) int { return cmp.Or(scores[b]-scores[a], strings.Compare(a.Path, b.Path)) }
	hits := slices.SortedFunc(maps.Keys(scores), bestFirst)
	found := searchHits{envelopeOf(ctx, "search"), query, []summary{}, min(len(hits), limit), true}
	for _, n := range hits[:found.Count] {
		found.Results = append(found.Results, n.summarize(scores[n]))
	}
	return found, nil
}

type report struct {
	envelope
	NotesCount int `json:"notes_count"`
	// Healthy says that every note has its text and its metadata, and that no change of key is under way.
	Healthy bool     `json:"encrypted_backup_ok"`
	Missing []string `json:"missing_encrypted,omitempty"`
	Damaged []string `json:"damaged_metadata,omitempty"`
	// KeySource is "none" before the first use, "stored" or "identity_file".
	KeySource    string `json:"key_source"`
	UnderOldKeys int    `json:"notes_under_old_key,omitempty"`
	*notePage
	NoPlaintextInGit bool `json:"plaintext_git_ignored"`
	NoKeysInGit      bool `json:"keys_git_ignored"`
}

type notePage struct {
	Notes      []summary `json:"notes"`
	Count      int       `json:"count"`
	NextOffset int       `json:"next_offset,omitempty"`
}

// status decrypts no document.
func (v *vault) status(ctx context.Context, action string, offset int) (report, error) {
	action = strings.ToLower(oneLine(action))
	if action != "" && action != "check" && action != "list" {
		return report{}, sdk.Errorf(codeInvalidStatus, "status_action must be check or list.")
	}
	x, err := v.open(ctx)
	if err != nil {
		return report{}, err
	}
	notes := x.sorted()
	r := report{envelope: envelopeOf(ctx, "status"), KeySource: "none", NoPlaintextInGit: true, NoKeysInGit: true}
	r.NotesCount = len(notes)
	r.UnderOldKeys = len(x.underOldKeys())
	if len(x.external) > 0 {
		r.KeySource = "identity_file"
	} else if x.stored != nil {
		r.KeySource = "stored"
	}
	if r.Missing, err = missingDocuments(ctx, notes); err != nil {
		return report{}, err
	}
	for _, n := range notes {
		if n.damaged && len(r.Damaged) < pageSize {
			r.Damaged = append(r.Damaged, n.Path)
		}
	}
	r.Healthy = len(r.Missing)+len(r.Damaged) == 0 && r.UnderOldKeys == 0 && !x.hasUnusedStoredKey()
	if action == "list" {
		r.notePage = pageOf(notes, offset)
	}
	return r, nil
}

// missingDocuments returns the paths of up to a page of notes that have lost their text.
func missingDocuments(ctx context.Context, notes []*note) (paths []string, err error) {
	present := make(map[string]bool, len(notes))
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: documentPrefix, KeysOnly: true}) {
		if err != nil {
			return nil, err
		}
		present[entry.Key] = true
	}
	for _, n := range notes {
		if present[documentKey(n.id)] || len(paths) == pageSize {
			continue
		}
		// It may just have been deleted.
		current, err := getOptional(ctx, metadataKey(n.id))
		if err != nil {
			return nil, err
		}
		if current.Version == n.version {
			paths = append(paths, n.Path)
		}
	}
	return paths, nil
}

func pageOf(notes []*note, offset int) *notePage {
	start := min(max(offset, 0), len(notes))
	end := min(start+pageSize, len(notes))
	p := &notePage{Notes: []summary{}, Count: end - start}
	for _, n := range notes[start:end] {
		p.Notes = append(p.Notes, n.summarize(0))
	}
	if end < len(notes) {
		p.NextOffset = end
	}
	return p
}

type maintenance struct {
	envelope
	Algorithm       string `json:"algorithm"`
	Recipient       string `json:"recipient"`
	IdentityCreated bool   `json:"identity_created,omitempty"`
	EncryptedCount  int    `json:"encrypted_count,omitempty"`
}

// maintain does now what would otherwise happen by itself: make the key, and finish a change of key.
func (v *vault) maintain(ctx context.Context, action string) (m maintenance, err error) {
	switch strings.ToLower(oneLine(action)) {
	case "init", "init-encryption":
	case "", "sync-encrypted", "encrypt-all":
		if _, err := v.rekey(ctx); err != nil {
			return m, err
		}
		x, err := v.open(ctx)
		if err != nil {
			return m, err
		}
		m.EncryptedCount = len(x.byPath)
	default:
		return m, sdk.Errorf(codeInvalidMaintenance,
			"maintenance_action must be init, init-encryption, sync-encrypted or encrypt-all.")
	}
	k, created, err := v.ensureKey(ctx)
	return maintenance{envelopeOf(ctx, "maintain"), k.algorithm, k.public, created, m.EncryptedCount}, err
}
