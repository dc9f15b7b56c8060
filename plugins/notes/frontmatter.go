package notes

import (
	"errors"
	"io"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	fence          = "---\n"
	maxFrontMatter = 64 << 10
	noteType       = "private-note"
)

// frontMatter keeps values as nodes, so that 0012 or 1e3 stays as it was written.
type frontMatter map[string]*yaml.Node

// leadingFields come first, in this order. Others follow by name.
var leadingFields = []string{"title", "summary", "type", "contains_secret", "tags", "created_at", "updated_at"}

// splitDocument leaves in the body whatever it could not write back without loss.
func splitDocument(text string) (frontMatter, string) {
	if header, body, found := textutil.CutFrontMatter(text, isFence); found {
		if fields := parseFrontMatter(header); fields.describesNote() {
			return fields, strings.TrimPrefix(body, "\n")
		}
	}
	return frontMatter{}, text
}

func isFence(line string) bool { return line == fence }

// describesNote tells a note's front matter from YAML that is the note's text, such as a Kubernetes Secret.
func (f frontMatter) describesNote() bool {
	return f.isWhole() || f["title"] != nil || f["summary"] != nil || f["tags"] != nil || f["contains_secret"] != nil
}

// isWhole reports whether it is as a read gave it, so that a field that is missing was removed.
func (f frontMatter) isWhole() bool { return f["type"] != nil && f["type"].Value == noteType }

func parseFrontMatter(header string) frontMatter {
	var root yaml.Node
	decoder := yaml.NewDecoder(strings.NewReader(header))
	if decoder.Decode(&root) != nil || !errors.Is(decoder.Decode(new(yaml.Node)), io.EOF) ||
		!isPlain(&root) || len(root.Content) != 1 || root.Content[0].Kind != yaml.MappingNode {
		return nil
	}
	fields := frontMatter{}
	for pair := range slices.Chunk(root.Content[0].Content, 2) {
		if pair[0].Kind != yaml.ScalarNode || fields[pair[0].Value] != nil {
			return nil
		}
		fields[pair[0].Value] = pair[1]
	}
	return fields
}

// isPlain reports whether node has no comment or anchor, which would not survive merging and sorting.
func isPlain(node *yaml.Node) bool {
	return node.HeadComment+node.LineComment+node.FootComment+node.Anchor == "" &&
		!slices.ContainsFunc(node.Content, func(child *yaml.Node) bool { return !isPlain(child) })
}

func quoted(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Style: yaml.SingleQuotedStyle, Value: text}
}

// bare is for values of our own, never for a user's text.
func bare(value string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: value} }

func quotedList(texts []string) *yaml.Node {
	list := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
	for _, text := range texts {
		list.Content = append(list.Content, quoted(text))
	}
	return list
}

func textOf(name string, node *yaml.Node) (string, error) {
	switch {
	case node == nil || node.Tag == "!!null":
		return "", nil
	case node.Kind != yaml.ScalarNode:
		return "", sdk.Errorf(codeMetadataInvalid, "In the front matter, %s must be text.", name)
	}
	return node.Value, nil
}

// tags takes a list, or one text with commas.
func (f frontMatter) tags() (tags []string, err error) {
	node := f["tags"]
	if node == nil || node.Kind != yaml.SequenceNode {
		text, err := textOf("tags", node)
		return strings.Split(text, ","), err
	}
	for _, item := range node.Content {
		tag, err := textOf("each of tags", item)
		if err != nil {
			return nil, err
		}
		tags = append(tags, tag)
	}
	return tags, nil
}

func (f frontMatter) isTrue(name string) bool {
	return f[name] != nil && strings.EqualFold(f[name].Value, "true")
}

func joinDocument(fields frontMatter, body string) ([]byte, error) {
	header, err := writeFrontMatter(fields)
	return []byte(fence + string(header) + fence + "\n" + body), err
}

func writeFrontMatter(fields frontMatter) ([]byte, error) {
	others := slices.DeleteFunc(slices.Sorted(maps.Keys(fields)), func(name string) bool {
		return slices.Contains(leadingFields, name)
	})
	mapping := &yaml.Node{Kind: yaml.MappingNode}
	for _, name := range slices.Concat(leadingFields, others) {
		if value := fields[name]; value != nil {
			mapping.Content = append(mapping.Content, &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: name},
				value)
		}
	}
	header, err := yaml.Marshal(mapping)
	if err != nil {
		return nil, sdk.Errorf(codeMetadataInvalid,
			"The front matter cannot be written as YAML. Move its unusual fields into the text.")
	}
	if len(header) > maxFrontMatter {
		return nil, sdk.Errorf(codeMetadataTooLarge,
			"The front matter may be %d KiB. Move some of it into the text.", maxFrontMatter>>10)
	}
	return header, nil
}
