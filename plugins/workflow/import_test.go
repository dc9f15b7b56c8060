package workflow

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func monthly(month int) time.Time { return time.Date(2026, time.Month(month), 1, 0, 0, 0, 0, time.UTC) }

// bringing imports a version of "a" that was published in a month, and retired in another unless that is zero.
func importOf(version string, published, retiredIn int, more args) args {
	fields := args{"status": active, "published_at": monthly(published)}
	if retiredIn != 0 {
		fields["status"] = "Retired"
		fields["retired_at"] = monthly(retiredIn)
	}
	maps.Copy(fields, more)
	return args{"template": publishArgs("a", version, fields)["template"]}
}

func (f fixture) importTemplate(request args) string {
	f.t.Helper()
	post, err := http.NewRequestWithContext(f.t.Context(), http.MethodPost, f.URL+"/v1/workflow/import",
		bytes.NewReader(encode(request)))
	equal(f.t, err, nil)
	post.Header.Set("Authorization", "Bearer "+sdktest.OwnerToken)
	response, err := http.DefaultClient.Do(post)
	equal(f.t, err, nil)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	equal(f.t, err, nil)
	return string(body)
}

func (f fixture) versionOfA(version string) template {
	return f.do(args{"action": "get", "template_id": "a", "template_version": version}).Template
}

func TestImportDoesNotDependOnOrder(t *testing.T) {
	// 3 was rolled back to 2, and that publish was cut short before it retired 3.
	files := []args{
		importOf("1", 1, 2, nil), importOf("3", 2, 0, nil),
		importOf("2", 3, 0, args{"match": args{"keywords": []string{"logs"}}}),
	}
	for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		f := newFixture(t)
		for _, i := range order {
			contains(t, f.importTemplate(files[i]), `"imported"`)
		}
		for _, i := range order {
			equal(t, parse[ImportAnswer]([]byte(f.importTemplate(files[i]))).Outcome,
				[]string{"unchanged", "kept", "unchanged"}[i])
		}
		equal(t, f.do(args{"action": "list", "template_status": retired}).listed(), "a@1 retired, a@3 retired")
		equal(t, parse[summary](f.do(args{"action": "list"}).Templates[0]).VersionCount, 3)
		equal(t, f.do(args{"action": "match", "goal": "logs"}).Candidates[0].Version, "2")
		equal(t, []time.Time{f.versionOfA("1").PublishedAt, f.versionOfA("1").RetiredAt, f.versionOfA("3").RetiredAt},
			[]time.Time{monthly(1), monthly(2), monthly(3)})
	}
}

func TestImportGivesWayToWhatHappenedHere(t *testing.T) {
	f := newFixture(t)
	f.importTemplate(importOf("1", 1, 0, nil))
	contains(t, f.importTemplate(importOf("1", 1, 0, args{"title": "Other"})), `"kept"`, "different")
	contains(t, f.importTemplate(importOf("1", 1, 2, nil)), `"updated"`)
	contains(t, f.importTemplate(importOf("2", 2, 0, args{"colour": "red"})), `"imported"`, "colour")
	f.do(retireArgs("a", "2"))
	contains(t, f.importTemplate(importOf("2", 2, 0, nil)), `"kept"`, "retired here")
	f.do(publishArgs("a", "3", nil))
	contains(t, f.importTemplate(importOf("3", 3, 4, nil)), `"kept"`, "published here")
	contains(t, f.importTemplate(importOf("4", 12000, 0, nil)), `"imported"`, "version 3 is active")
	equal(t, f.versionOfA("").Version, "3")
}

func TestImportOptionsAndRefusals(t *testing.T) {
	f := newFixture(t)
	dry := importOf("1", 1, 0, nil)
	dry["dry_run"] = true
	contains(t, f.importTemplate(dry), `"imported"`)
	contains(t, f.importTemplate(importOf("1", 1, 0, args{"status": "draft"})), codeInvalid, "active or retired")
	contains(t, f.importTemplate(importOf("1", 1, 0, args{"published_at": "May"})), codeInvalid, "published_at")
	contains(t, f.importTemplate(importOf("1", 1, 0, args{"steps": nil})), codeInvalid, "steps")
	equal(t, f.do(args{"action": "list"}).Total, 0)

	f.importTemplate(importOf("2", 1, 0, nil))
	latest := importOf("1", 1, 0, nil)
	latest["latest"] = true
	contains(t, f.importTemplate(latest), "retires version 2")
	equal(t, f.versionOfA("").Version, "1")
}

func TestPublishAndImportMeetTheSameLimits(t *testing.T) {
	p := New()
	p.Start = func(ctx context.Context) error {
		_, err := sdk.Apply(ctx, sdk.Put(headKey, encode(head{Families: maxFamilies - 1})),
			sdk.Put(familyKey("full"), encode(family{Versions: maxVersions})))
		return err
	}
	f := fixture{sdktest.New(t, p), t}
	// the last id, which counts although it is retired
	contains(t, f.importTemplate(importOf("1", 1, 2, nil)), `"imported"`)
	for id, cause := range map[string]string{"other": "5000 template ids", "full": "1000 versions"} {
		f.refuses(publishArgs(id, "1", nil), sdk.QuotaExceeded, cause)
		for _, dry := range []bool{true, false} {
			request := importOf("1", 1, 0, args{"id": id})
			request["dry_run"] = dry
			contains(t, f.importTemplate(request), sdk.QuotaExceeded, cause)
		}
	}
	f.do(publishArgs("a", "2", nil))
}

func TestAListAgreesWithTheVersionsHoweverTheyCame(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 4))
	for range 8 {
		f := newFixture(t)
		f.do(publishArgs("a", "0", nil))
		for range 12 {
			version := fmt.Sprint(random.IntN(6))
			if kind := random.IntN(4); kind < 2 {
				f.importTemplate(importOf(version, 1+random.IntN(6), 7*kind, nil))
			} else {
				// a refusal must change nothing
				_, _ = f.Call(sdktest.Owner, toolName,
					[]args{publishArgs("a", version, nil), retireArgs("a", version)}[kind-2])
			}
			stored, actives := 0, []string{}
			for version := range 6 {
				result, err := f.Call(sdktest.Owner, toolName,
					args{"action": "get", "template_id": "a", "template_version": fmt.Sprint(version)})
				if err == nil {
					stored++
					if parse[answer](result.Structured).Template.Status == active {
						actives = append(actives, fmt.Sprintf("a@%d active", version))
					}
				}
			}
			equal(t, parse[summary](f.do(args{"action": "list"}).Templates[0]).VersionCount, stored)
			equal(t, f.do(args{"action": "list", "template_status": active}).listed(), strings.Join(actives, ", "))
		}
	}
}
