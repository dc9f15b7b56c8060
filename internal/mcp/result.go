package mcp

// TextBlock returns one text item of a result's content.
func TextBlock(text string) Raw {
	return Object{{"type", Raw(`"text"`)}, {"text", Quote(text)}}.JSON()
}

func withText(text string, rest ...Member) Raw {
	return append(Object{{"content", Array([]Raw{TextBlock(text)})}}, rest...).JSON()
}

// TextResult returns a tool result that holds text.
func TextResult(text string) Raw { return withText(text) }

// StructuredResult returns a tool result that holds an object, and the same as
// text for clients that read only that.
func StructuredResult(object Raw) Raw {
	return withText(string(object), Member{"structuredContent", object})
}

// ErrorResult returns a failed tool result. It has no structuredContent, which
// some clients would check against the tool's output schema.
func ErrorResult(text string, rest ...Member) Raw {
	return withText(text, append(Object{{"isError", Raw("true")}}, rest...)...)
}
