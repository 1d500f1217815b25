package rpc

import (
	"context"
	"encoding/json"
	"math"
	"path"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime/skills"
)

// withSkills makes a method of a function that uses the workspace's skills.
func withSkills[In any](run func(context.Context, *skills.Store, *In) (any, error)) method[In] {
	return func(c call, ctx context.Context, in *In) (out any, err error) {
		var from struct {
			Chat string `json:"chat"` // from the hook in LangBot, if a chat's tool is asking
		}
		if err := loose.Decode(c.Data, &from); err != nil {
			return nil, err
		}
		chat, err := c.workspace.SkillsChat(from.Chat)
		if err != nil {
			return nil, err
		}
		err = c.workspace.WithSkills(ctx, func(ctx context.Context, store *skills.Store) error {
			store.Chat = chat
			out, err = run(ctx, store, in)
			return err
		})
		return out, err
	}
}

// withZip gives a method its upload, which is consumed even if the method fails.
func withZip(run method[zipRequest]) method[zipRequest] {
	return func(c call, ctx context.Context, in *zipRequest) (any, error) {
		file, err := c.uploads.take(c.uploadKey(string(in.FileKey)))
		if err != nil { // LangBot 4.10 sends the zip with no context.
			file, err = c.uploads.take(uploadKey{name: string(in.FileKey)})
		}
		if err != nil {
			return nil, err
		}
		defer file.close()
		in.upload = skills.Upload{
			Zip: file.reader(), Filename: string(in.Filename), Subdir: string(in.Subdir), Suffix: in.Suffix.trimmed(),
		}
		return run(c, ctx, in)
	}
}

// An optionalText distinguishes an absent field from null, and is not trimmed. The text of null is "".
type optionalText struct {
	text *string // nil if absent
	null bool
}

func (o *optionalText) UnmarshalJSON(data []byte) error {
	o.text, o.null = new(string), data[0] == 'n'
	if data[0] == '"' {
		return json.Unmarshal(data, o.text)
	}
	return (*loose.String)(o.text).UnmarshalJSON(data)
}

func (o optionalText) String() string {
	if o.text == nil {
		return ""
	}
	return *o.text
}

func (o optionalText) trimmed() string { return strings.TrimSpace(o.String()) }

type skillReply struct {
	Name          string  `json:"name"`
	DisplayName   string  `json:"display_name"`
	Description   string  `json:"description"`
	Instructions  string  `json:"instructions"`
	PackageRoot   string  `json:"package_root"`
	EntryFile     string  `json:"entry_file"`
	PythonProject bool    `json:"python_project"`
	CreatedAt     string  `json:"created_at"`
	UpdatedAt     string  `json:"updated_at"`
	SourcePath    *string `json:"source_path,omitempty"` // in a preview
	Error         string  `json:"error,omitempty"`       // in a preview, for a skill that cannot be installed
}

func newSkillReply(s *skills.Skill) *skillReply {
	if s == nil {
		return nil
	}
	return &skillReply{
		Name: s.Name, DisplayName: s.DisplayName, Description: s.Description, Instructions: s.Instructions,
		PackageRoot: s.PackageRoot, EntryFile: s.EntryFile, PythonProject: s.PythonProject,
		CreatedAt: fileTime(s.Created), UpdatedAt: fileTime(s.Updated),
	}
}

// fileTime writes a time as Python's isoformat does.
func fileTime(t time.Time) string { return strings.Replace(timestamp(t), ".000000", "", 1) }

func oneSkill(skill *skills.Skill, err error) (any, error) {
	return field("skill", newSkillReply(skill)), err
}

func manySkills(list []*skills.Skill, err error) (any, error) {
	return field("skills", each(list, newSkillReply)), err
}

// A skillName is compared exactly, so it is not a [loose.String].
type skillName struct {
	Name string `json:"name"`
}

type skillRequest struct {
	skillName
	Skill struct {
		Name         loose.String `json:"name"`
		DisplayName  optionalText `json:"display_name"`
		Description  optionalText `json:"description"`
		Instructions optionalText `json:"instructions"`
		PackageRoot  optionalText `json:"package_root"`
	} `json:"skill"`
}

func (r *skillRequest) fields() skills.Fields {
	s := r.Skill
	return skills.Fields{
		Name: string(s.Name), PackageRoot: s.PackageRoot.trimmed(),
		DisplayName: s.DisplayName.text, Description: s.Description.text, Instructions: s.Instructions.text,
	}
}

func listSkills(ctx context.Context, store *skills.Store, _ *none) (any, error) {
	return manySkills(store.List(ctx))
}

func getSkill(ctx context.Context, store *skills.Store, in *skillName) (any, error) {
	return oneSkill(store.Get(ctx, in.Name))
}

func createSkill(ctx context.Context, store *skills.Store, in *skillRequest) (any, error) {
	if in.Skill.PackageRoot.null {
		return nil, box.ErrInvalid.Errorf("skill.package_root must be text, or be left out")
	}
	return oneSkill(store.Create(ctx, in.fields()))
}

func updateSkill(ctx context.Context, store *skills.Store, in *skillRequest) (any, error) {
	return oneSkill(store.Update(ctx, in.Name, in.fields()))
}

func deleteSkill(ctx context.Context, store *skills.Store, in *skillName) (any, error) {
	return field("deleted", in.Name), store.Delete(ctx, in.Name)
}

type skillFileRequest struct {
	skillName
	Path          loose.String `json:"path"`
	Content       optionalText `json:"content"`
	IncludeHidden loose.Bool   `json:"include_hidden"`
	MaxEntries    loose.Int    `json:"max_entries"`
}

func (r *skillFileRequest) setDefaults() { r.MaxEntries = 200 }

func scanSkill(ctx context.Context, store *skills.Store, in *skillFileRequest) (any, error) {
	skill, err := store.Scan(ctx, string(in.Path))
	return newSkillReply(skill), err
}

type skillDirReply struct {
	Skill     skillName    `json:"skill"`
	BasePath  string       `json:"base_path"`
	Entries   []skillEntry `json:"entries"`
	Truncated bool         `json:"truncated"`
}

type skillEntry struct {
	Path  string `json:"path"`
	Name  string `json:"name"`
	IsDir bool   `json:"is_dir"`
	Size  *int64 `json:"size"`
}

func listSkillFiles(ctx context.Context, store *skills.Store, in *skillFileRequest) (any, error) {
	if err := box.CheckRange("max_entries", int(in.MaxEntries), 1, math.MaxInt); err != nil {
		return nil, err
	}
	dir, err := store.ListFiles(ctx, in.Name, string(in.Path), bool(in.IncludeHidden), int(in.MaxEntries))
	if err != nil {
		return nil, err
	}
	out := &skillDirReply{in.skillName, dir.Path, []skillEntry{}, dir.Truncated}
	for _, file := range dir.Files {
		entry := skillEntry{Path: file.Path, Name: path.Base(file.Path), IsDir: file.IsDir}
		if !file.IsDir {
			entry.Size = &file.Size
		}
		out.Entries = append(out.Entries, entry)
	}
	return out, nil
}

type skillFileReply struct {
	Skill   skillName `json:"skill"`
	Path    string    `json:"path"`
	Content *string   `json:"content,omitempty"`       // after a read
	Written *int      `json:"bytes_written,omitempty"` // after a write
}

func readSkillFile(ctx context.Context, store *skills.Store, in *skillFileRequest) (any, error) {
	text, err := store.ReadFile(ctx, in.Name, string(in.Path))
	if err != nil {
		return nil, err
	}
	return skillFileReply{Skill: in.skillName, Path: text.Path, Content: &text.Content}, nil
}

func writeSkillFile(ctx context.Context, store *skills.Store, in *skillFileRequest) (any, error) {
	content := in.Content.String()
	written, err := store.WriteFile(ctx, in.Name, string(in.Path), content)
	return skillFileReply{Skill: in.skillName, Path: written, Written: new(len(content))}, err
}

type zipRequest struct {
	FileKey     loose.String `json:"file_key"`
	Filename    loose.String `json:"filename"`
	Subdir      loose.String `json:"source_subdir"`
	Suffix      optionalText `json:"target_suffix"`
	SourcePaths []string     `json:"source_paths"`
	SourcePath  loose.String `json:"source_path"`

	upload skills.Upload
}

func (r *zipRequest) setDefaults() { r.Filename, r.Suffix.text = "skill.zip", new("upload") }

func previewZip(ctx context.Context, store *skills.Store, in *zipRequest) (any, error) {
	previews, err := store.Preview(ctx, in.upload)
	return field("skills", each(previews, func(preview skills.ZipSkill) *skillReply {
		out := newSkillReply(preview.Skill)
		out.SourcePath = &preview.SourcePath
		if preview.Err != nil {
			out.Error = preview.Description
		}
		return out
	})), err
}

func installZip(ctx context.Context, store *skills.Store, in *zipRequest) (any, error) {
	if in.SourcePath != "" {
		in.SourcePaths = append(in.SourcePaths, string(in.SourcePath))
	}
	return manySkills(store.Install(ctx, in.upload, in.SourcePaths))
}
